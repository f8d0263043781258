"""`tracker notify` and `tracker prometheus`: word of a run, for those who are not watching it."""

import contextlib
import time

import click

from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder
from tracker.runners.probe import variables


@click.command()
@click.argument("urls", metavar="[URL]...", nargs=-1, envvar=variables.NOTIFY)
def notify(urls: tuple[str, ...]) -> None:
    """Send a test message to each URL, or to those in $TRACKER_NOTIFY."""
    from tracker.launch.destinations import Message, destination

    if not urls:
        raise UsageError(f"give a URL, or set {variables.NOTIFY}.")
    test = Message(
        "A test from tracker", "Findings, alerts and ends of runs will come here.", "info"
    )
    failures = []
    for place, (name, send) in enumerate([destination(url, retries=0) for url in urls], 1):
        name += f" (URL {place})" * (len(urls) > 1)
        try:
            send(test)
            click.echo(f"Sent to {name}.")
        except TrackerError as error:
            failures.append(f"sending to {name} failed: {error}")
    if failures:
        raise TrackerError("\n".join(failures))


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help="Serve them there; 0 picks a port.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--file",
    "path",
    type=click.Path(dir_okay=False),
    help="Write them there, for node_exporter's textfile collector.",
)
@click.option(
    "--every",
    type=click.FloatRange(1, 86400),
    metavar="SECONDS",
    help="Keep writing the file, at this interval.",
)
def prometheus(port: int | None, host: str, path: str | None, every: float | None) -> None:
    """Print each live run's step, loss, status and findings in Prometheus's text format."""
    import prometheus_client

    from tracker.render.prometheus import LiveRuns
    from tracker.store import Store

    if every and not path:
        raise UsageError("--every needs --file.")
    if path and port is not None:
        raise UsageError("give either --port or --file.")
    registry = prometheus_client.CollectorRegistry()
    registry.register(LiveRuns(Store(DataFolder.from_environment())))
    with contextlib.suppress(KeyboardInterrupt):
        if port is not None:
            try:
                server, thread = prometheus_client.start_http_server(port, host, registry)
            except OSError as error:
                raise TrackerError(f"cannot listen on {host}:{port}: {error.strerror}.") from None
            click.echo(f"Metrics: http://{host}:{server.server_port}/metrics")
            thread.join()
        elif path:
            prometheus_client.write_to_textfile(path, registry)
            while every:
                time.sleep(every)
                prometheus_client.write_to_textfile(path, registry)
        else:
            click.echo(prometheus_client.generate_latest(registry), nl=False)
