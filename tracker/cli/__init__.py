"""The `tracker` command. Each subcommand is the `command` of one module, loaded when called."""

import importlib
import sys
import traceback
from typing import Any

import click

from tracker import __version__
from tracker.analysis.phrases import printable
from tracker.errors import TrackerError

COMMANDS = {
    "run": "run",
    "hook": "hook",
    "sync": "sync",
    "runs": "runs",
    "show": "show",
    "findings": "findings",
    "status": "status",
    "layout": "layout",
    "compare": "compare",
    "sql": "sql",
    "dashboard": "dashboard",
    "report": "report",
    "tag": "tag",
    "delete": "delete",
    "prune": "prune",
    "import": "importing",
    "export": "export",
    "publish": "publish",
    "pull": "pull",
    "rebuild": "rebuild",
    "doctor": "doctor",
    "demo": "demo",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{COMMANDS[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrackerError as error:
            click.echo(f"tracker: {printable(str(error))}", err=True)
            ctx.exit(error.exit_code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tracker")
def cli() -> None:
    """Record distributed training, and say which rank, step and parameter went wrong, and why.

    Data lives in $TRACKER_DIR, by default ./.tracker. RUN is a run's id, a unique prefix of it,
    a name (its latest run) or `latest`.
    """


def main() -> None:
    try:
        cli(prog_name="tracker")
    except OSError as error:
        click.echo(f"tracker: {printable(str(error))}", err=True)
        sys.exit(TrackerError.exit_code)
    except Exception:
        # Python's own exit code, 1, would read as a verdict or as the job's.
        click.echo(printable(traceback.format_exc()), err=True, nl=False)
        sys.exit(TrackerError.exit_code)
