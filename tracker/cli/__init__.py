"""The `tracker` command. A subcommand's module is imported only when it is needed."""

import atexit
import gc
import pkgutil
import sys
import traceback
from typing import Any

import click

from tracker import __version__
from tracker.analysis.phrases import printable
from tracker.errors import TrackerError

# In the order of `--help`, each with its `module:function` in this package.
COMMANDS = {
    "run": "run:command",
    "hook": "hook:command",
    "sync": "sync:command",
    "runs": "runs:list_runs",
    "show": "show:show",
    "findings": "show:findings",
    "status": "show:status",
    "layout": "show:layout",
    "code": "changes:code",
    "diff": "changes:diff",
    "compare": "compare:compare",
    "fingerprint": "compare:fingerprint",
    "checkpoint": "checkpoint:command",
    "files": "files:command",
    "sql": "sql:command",
    "dashboard": "dashboard:dashboard",
    "report": "dashboard:write_report",
    "notify": "monitoring:notify",
    "prometheus": "monitoring:prometheus",
    "tag": "runs:tag",
    "delete": "cleanup:delete",
    "prune": "cleanup:prune",
    "import": "import_export:import_command",
    "export": "import_export:export_command",
    "publish": "history:publish",
    "pull": "history:pull",
    "rebuild": "cleanup:rebuild",
    "doctor": "doctor:command",
    "demo": "demo:command",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"{__name__}.{COMMANDS[cmd_name]}")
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
    # Imports make many objects and little garbage. Looking for it took a fifth of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        cli(prog_name="tracker")
    except OSError as error:
        click.echo(f"tracker: {printable(str(error))}", err=True)
        sys.exit(TrackerError.exit_code)
    except Exception:
        # Python's own exit code, 1, would read as a verdict or as the job's.
        click.echo(printable(traceback.format_exc()), err=True, nl=False)
        sys.exit(TrackerError.exit_code)
