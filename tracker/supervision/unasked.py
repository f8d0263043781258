"""A supervisor that a Python starts for itself: under TRACKER_RECORD, or as a task of `srun`."""

import json
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import click

from tracker.cluster.seats import Seat
from tracker.errors import TrackerError
from tracker.logs.folder import RunFolder
from tracker.runners.probe import variables
from tracker.runners.supervisor.injection import has_probe
from tracker.supervision.console import Console
from tracker.supervision.options import Options

RECORD_VARIABLE = "TRACKER_RECORD"

# If tracker has since been removed, the job must still run.
_START = f"""import json, os, sys
sys.path[:] = json.loads(sys.argv[1])
try:
    from {__name__} import main
except Exception as error:
    print("tracker: the job goes on unrecorded:", error, file=sys.stderr, flush=True)
    for name in {(RECORD_VARIABLE, variables.RELAY, variables.RUN_FOLDER)}:
        os.environ.pop(name, None)
    os.execv(sys.argv[2], sys.argv[2:])
main(sys.argv[2:])
"""


def supervisor_command() -> list[str]:
    """Starts this tracker, whatever the job's environment holds. The job's command follows."""
    home = str(Path(__file__).absolute().parents[2])
    entries = sys.path if sys.flags.safe_path else sys.path[1:]
    path = [os.path.abspath(entry) for entry in entries if not has_probe(entry)]
    path = path if home in path else [home, *path]
    return [sys.executable, "-I", "-S", "-c", _START, json.dumps(path)]


def relay_variables(seat: Seat, folder: RunFolder) -> dict[str, str]:
    """With these, each task of an `srun` in the job gets a supervisor on its own node."""
    assert seat.storage is not None
    outer = {
        "supervisor": supervisor_command(),
        "step": os.environ.get("SLURM_STEP_ID"),
        "node": seat.node,
        "storage": seat.storage.address,
        "folder": str(folder.path),
    }
    return {variables.RELAY: json.dumps(outer)}


def main(command: list[str]) -> NoReturn:
    from tracker.supervision.session import supervise

    asked, relay = (os.environ.pop(name, "") for name in (RECORD_VARIABLE, variables.RELAY))
    os.environ.pop(variables.RUN_FOLDER, None)
    try:
        options = _of_a_task(json.loads(relay)) if relay else _as_asked(asked)
        code = supervise(command, replace(options, is_unasked=True)).exit_code
    except TrackerError as error:  # the job has not been started
        Console().warn(f"{error} The job goes on unrecorded.")
        os.execv(command[0], command)
    sys.exit(code)


def _of_a_task(outer: dict[str, str]) -> Options:
    run_id = Path(outer["folder"]).name
    return Options(run_id=run_id, storage=outer["storage"], within=outer["node"], quiet=True)


def _as_asked(asked: str) -> Options:
    from tracker.cli.run import command, options_from

    try:
        words = shlex.split(asked) if asked.lstrip().startswith("-") else []
        given = command.make_context(RECORD_VARIABLE, words, help_option_names=[]).params
    except (ValueError, click.ClickException) as error:
        raise TrackerError(f"{RECORD_VARIABLE} cannot be read: {str(error).rstrip('.')}.") from None
    if extra := given.pop("job"):
        raise TrackerError(f"{RECORD_VARIABLE} takes options only, not {extra[0]!r}.")
    return options_from(**given)
