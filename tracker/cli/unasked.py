"""`tracker run` as a Python starts it for itself: under TRACKER_RECORD, or as a task of `srun`.

Installed hooks import this module by name.
"""

import json
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import click

from tracker.cli import run
from tracker.errors import TrackerError
from tracker.launch.console import Console
from tracker.launch.options import Options
from tracker.launch.supervisor import supervise
from tracker.runners.probe import variables


def main(command: list[str]) -> NoReturn:
    asked, relay = (os.environ.pop(name, "") for name in (variables.RECORD, variables.RELAY))
    os.environ.pop(variables.RUN_FOLDER, None)
    try:
        options = _of_a_task(json.loads(relay)) if relay else _as_asked(asked)
        code = supervise(command, replace(options, is_automatic=True)).exit_code
    except TrackerError as error:  # the job has not been started
        Console().warn(f"{error} The job goes on unrecorded.")
        os.execv(command[0], command)
    sys.exit(code)


def _of_a_task(outer: dict[str, str]) -> Options:
    run_id = Path(outer["folder"]).name
    return Options(run_id=run_id, storage=outer["storage"], within=outer["node"], quiet=True)


def _as_asked(asked: str) -> Options:
    try:
        words = shlex.split(asked) if asked.lstrip().startswith("-") else []
        given = run.command.make_context(variables.RECORD, words, help_option_names=[]).params
    except (ValueError, click.ClickException) as error:
        raise TrackerError(
            f"{variables.RECORD} cannot be read: {str(error).rstrip('.')}."
        ) from None
    if extra := given.pop("job"):
        raise TrackerError(f"{variables.RECORD} takes options only, not {extra[0]!r}.")
    return Options.parse(**given)
