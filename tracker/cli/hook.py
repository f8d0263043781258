"""`tracker hook`: lets an environment variable stand in for `tracker run`."""

import subprocess
import sys
from pathlib import Path

import click

from tracker.errors import TrackerError, UsageError
from tracker.runners.probe import reexec, variables
from tracker.runners.process.injection import supervisor_command

_MODULE = "_tracker_hook"
_ASK = (
    "import sys, sysconfig; assert sys.version_info >= (3, 9); print(sysconfig.get_path('purelib'))"
)


@click.command("hook")
@click.option(
    "--python",
    metavar="PATH",
    help="The job's Python, if it is not the one that tracker is installed in.",
)
@click.option("--remove", is_flag=True, help="Take the hook out again.")
def command(python: str | None, remove: bool) -> None:
    """Make a Python environment record its jobs wherever TRACKER_RECORD is set.

    Run it once, as an image is built. While the variable is unset, nothing is loaded.
    """
    packages = _site_packages(python or sys.executable)
    module, trigger = packages / f"{_MODULE}.py", packages / f"{_MODULE}.pth"
    call = f"__import__({_MODULE!r}).record({supervisor_command()!a})"
    try:
        if remove:
            trigger.unlink(missing_ok=True)
            module.unlink(missing_ok=True)
        else:
            module.write_bytes(Path(reexec.__file__).read_bytes())
            trigger.write_text(f"import os; os.environ.get({variables.RECORD!r}) and {call}\n")
    except OSError as error:
        raise TrackerError(f"cannot write in {packages}: {error.strerror}.") from error
    click.echo(f"Removed {trigger}." if remove else f"Wrote {trigger}.")


def _site_packages(python: str) -> Path:
    try:
        answer = subprocess.run(
            [python, "-c", _ASK], stdin=subprocess.DEVNULL, capture_output=True, text=True
        ).stdout.splitlines()
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror}.") from None
    if not answer or not Path(answer[-1]).is_absolute():
        raise UsageError(f"{python} is not Python 3.9 or newer.")
    return Path(answer[-1])
