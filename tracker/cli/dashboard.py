"""`tracker dashboard`"""

import errno
import socket
import threading
import time
from importlib import resources

import click

from tracker.errors import UsageError

_HOST = "127.0.0.1"


def _check_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        why = "is taken" if error.errno == errno.EADDRINUSE else "may not be used"
        raise UsageError(f"port {port} {why}; choose another with --port.") from error


def _announce() -> None:
    from streamlit import config, runtime

    while True:
        time.sleep(0.1)
        bound = config.get_option("server.port") if runtime.exists() else 0
        with socket.socket() as probe:
            if bound and probe.connect_ex((_HOST, bound)) == 0:
                click.echo(f"Dashboard: http://{_HOST}:{bound}")
                return


@click.command("dashboard")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8501,
    show_default=True,
    help="The port on 127.0.0.1; 0 picks a free one.",
)
def command(port: int) -> None:
    """Serve the dashboard on this machine, until Ctrl-C."""
    _check_free(port)
    from streamlit import net_util
    from streamlit.web import cli

    # Streamlit would ask a public service for this host's address when a foreign page connects.
    vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)
    threading.Thread(target=_announce, daemon=True).start()
    # As flags, these outrank the user's own Streamlit settings.
    flags = {
        "server.address": _HOST,
        "server.port": port,
        "server.headless": "true",
        "server.baseUrlPath": "",
        "browser.gatherUsageStats": "false",
        "logger.hideWelcomeMessage": "true",
        "logger.level": "warning",
    }
    app = resources.files("tracker.dashboard") / "app.py"
    cli.main(["run", str(app), *(f"--{name}={value}" for name, value in flags.items())])
