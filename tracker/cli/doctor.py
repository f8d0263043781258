"""`tracker doctor`."""

import click

from tracker import doctor
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.runners.probe.budget.settings import read_settings


@click.command("doctor", context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=40,
    show_default=True,
    help="End the job after this many steps.",
)
@click.argument("job", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(job: tuple[str, ...], steps: int) -> None:
    """Try a job for a few steps, and print what is covered and what it costs.

    The job really runs, and is ended with SIGTERM. No run is kept. Exits with 1 if no step was
    seen, and like `tracker run` if the job failed or hung first.
    """
    if not job:
        raise UsageError("no command to try; try `tracker doctor -- torchrun train.py`.")
    if problems := read_settings()[1]:
        raise UsageError(problems[0])
    diagnosis = doctor.examine(job, steps, DataFolder.from_environment())
    click.echo(doctor.report(diagnosis))
    raise SystemExit(diagnosis.exit_code)
