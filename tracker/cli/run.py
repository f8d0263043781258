"""`tracker run`."""

from typing import Any

import click

from tracker.launch.options import STORAGE_VARIABLE, Options
from tracker.launch.supervisor import supervise
from tracker.runners.probe import variables


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--name", help="The run's name. By default, that of the script.")
@click.option("--project", help="The project that the run belongs to.")
@click.option("--tag", "tags", multiple=True, help="A tag. Repeatable.")
@click.option(
    "--id",
    "run_id",
    metavar="ID",
    envvar="TRACKER_ID",
    show_envvar=True,
    help="The run's id. Nodes that give the same one share a run, and a later start adds an "
    "attempt to it.",
)
@click.option(
    "--storage",
    metavar="PLACE",
    envvar=STORAGE_VARIABLE,
    show_envvar=True,
    help="A folder or s3://BUCKET/PATH that every node ships its logs to. By default, the nodes "
    "of a job must share the data folder.",
)
@click.option(
    "--hang-timeout",
    type=float,
    metavar="SECONDS",
    help="A hard limit on the time without a step or collective. By default the limit adapts to "
    "the run, and excuses a rank that is working.",
)
@click.option(
    "--on-hang",
    type=click.Choice(["report", "kill"]),
    default="report",
    show_default=True,
    help="With kill, end a hung job and exit 124.",
)
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning"]),
    help="Exit 123 if the job succeeds with a finding of this severity or worse.",
)
@click.option(
    "--on-finding",
    multiple=True,
    metavar="KINDS=ACTION",
    help="For findings of these kinds or severities, separated by commas: stop, signal:NAME or "
    "run:COMMAND. Repeatable.",
)
@click.option(
    "--webhook",
    metavar="URL",
    envvar="TRACKER_WEBHOOK",
    show_envvar=True,
    help="Post each finding that is an error or a warning there, as JSON.",
)
@click.option(
    "--notify",
    multiple=True,
    metavar="URL",
    envvar=variables.NOTIFY,
    show_envvar=True,
    help="Send findings, alerts and the run's end to Slack, Discord, Teams, mail or any other "
    "service of Apprise. Repeatable.",
)
@click.option(
    "--notify-on",
    metavar="TOPICS",
    envvar=variables.NOTIFY_ON,
    show_envvar=True,
    help="Only these, separated by commas: findings, alerts, failure, success.",
)
@click.option(
    "--alert",
    "alerts",
    multiple=True,
    metavar="'METRIC>NUMBER'",
    help="Raise an alert when a metric first crosses a threshold: <, <=, > or >=. Repeatable.",
)
@click.option(
    "--silence",
    multiple=True,
    metavar="KIND|GLOB|KIND:GLOB",
    help="Report nothing of this kind, or about these parameters. Repeatable.",
)
@click.option(
    "--copies",
    multiple=True,
    metavar="GLOB",
    help="Parameters that must be equal on all ranks that hold them. Repeatable.",
)
@click.option(
    "--shards",
    multiple=True,
    metavar="GLOB",
    help="Parameters that are meant to differ between ranks. Repeatable.",
)
@click.option(
    "--off", multiple=True, metavar="INSTRUMENT", help="Switch an instrument off. Repeatable."
)
@click.option(
    "--module-outputs",
    is_flag=True,
    help="Also record each module's outputs in the first steps, for `tracker compare`.",
)
@click.argument("job", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(job: tuple[str, ...], **given: Any) -> None:
    """Run a command and record every rank that it starts.

    Exits with the job's code (128 + n for signal n), with 124 after killing a hung job, and with
    123 where a finding stopped the job or reached --fail-on.
    """
    raise SystemExit(supervise(job, Options.parse(**given)).exit_code)
