"""`tracker doctor`."""

import shutil
import tempfile
from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.launch import doctor
from tracker.launch.options import check_budgets
from tracker.logs.folder import DataFolder
from tracker.runners import gpu_check
from tracker.runners.gpu_check import table


@click.command("doctor", context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=40,
    show_default=True,
    help="End the job after this many steps.",
)
@click.option("--gpu", is_flag=True, help="Check tracker on this machine's GPU, with its own jobs.")
@click.option(
    "--python",
    default="python",
    show_default=True,
    metavar="PATH",
    help="For --gpu: the Python that has your torch.",
)
@click.option(
    "--gpu-logs",
    type=click.Path(file_okay=False, path_type=Path),
    help="Judge the folder that a GPU check has left, on any machine.",
)
@click.argument("job", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
    job: tuple[str, ...], steps: int, gpu: bool, python: str, gpu_logs: Path | None
) -> None:
    """Try a job for a few steps, and print what is covered and what it costs.

    The job really runs, and is ended with SIGTERM. No run is kept. Exits with 1 if no step was
    seen, and like `tracker run` if the job failed or hung first. With --gpu or --gpu-logs, it exits
    with 1 if a check failed.
    """
    if bool(job) + gpu + (gpu_logs is not None) > 1:
        raise UsageError("give only one of a command, --gpu and --gpu-logs.")
    if gpu_logs is not None:
        raise SystemExit(_judge(gpu_logs))
    if gpu:
        raise SystemExit(_check_gpu(python))
    if not job:
        raise UsageError("no command to try; try `tracker doctor -- torchrun train.py`.")
    check_budgets()
    diagnosis = doctor.examine(job, steps, DataFolder.from_environment())
    click.echo(doctor.report(diagnosis))
    raise SystemExit(diagnosis.exit_code)


def _check_gpu(python: str) -> int:
    if shutil.which(python) is None:
        raise UsageError(f"cannot run {python}; name the Python that has your torch with --python.")
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    try:
        gpu_check.record(python, folder, lambda line: click.echo(line, err=True))
    except gpu_check.NoGpu as error:
        folder.rmdir()
        raise UsageError(str(error)) from None
    if code := _judge(folder):
        click.echo(f"The logs are in {folder}.")
    else:
        shutil.rmtree(folder)
    return code


def _judge(folder: Path) -> int:
    try:
        rows = table.rows(folder, doctor.alarms)
        text = table.text(folder, rows)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder} is not the whole folder of a GPU check: {error}") from None
    click.echo(phrases.printable(text))
    return int(any(row.verdict == table.FAILED for row in rows))
