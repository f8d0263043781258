"""The command with which a Python starts a supervisor for itself."""

import json
import os

from tracker.launch.cluster.seats import Seat
from tracker.logs.folder import RunFolder
from tracker.runners.probe import variables
from tracker.runners.process.injection import own_python

RECORD_VARIABLE = "TRACKER_RECORD"

# `tracker hook` stores this, so the name that it imports is kept. If tracker has since been
# removed, the job must still run.
_START = f"""import os
try:
    from tracker.cli.unasked import main
except Exception as error:
    print("tracker: the job goes on unrecorded:", error, file=sys.stderr, flush=True)
    for name in {(RECORD_VARIABLE, variables.RELAY, variables.RUN_FOLDER)}:
        os.environ.pop(name, None)
    os.execv(sys.argv[2], sys.argv[2:])
main(sys.argv[2:])
"""


def supervisor_command() -> list[str]:
    """Starts this tracker, whatever the job's environment holds. The job's command follows."""
    return own_python(_START)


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
