"""A long run's assessment, left in its folder so that others need not read its logs again."""

import contextlib
import json
import os
import time
from collections.abc import Sequence

from tracker import __version__
from tracker.analysis.assessment import Assessment
from tracker.logs.folder import LogFile, RunFolder

FILE = "assessment.json"
LARGE = 4 << 20  # bytes of logs; a smaller run is read in a moment
_EVERY_S = 1.0
_FRESH_S = 5.0  # a live run's file that is older has lost its supervisor
_MAX_SHARE_OF_TIME = 0.05


class Publisher:
    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.path / FILE
        self._due = 0.0

    def offer(self, run: Assessment, logs: Sequence[LogFile]) -> None:
        """Where the folder is read-only or full, readers do the work themselves."""
        if sum(log.size for log in logs) < LARGE:
            return
        began = time.monotonic()
        with contextlib.suppress(OSError):
            if run.ended_at is None and began < self._due:
                os.utime(self._path)
                return
            stored = {"source": _source(logs), "assessment": run.to_json()}
            scratch = self._path.with_name(f".{FILE}.{os.getpid()}")
            try:
                scratch.write_text(json.dumps(stored))
                scratch.replace(self._path)
            finally:
                scratch.unlink(missing_ok=True)
        self._due = began + max(_EVERY_S, (time.monotonic() - began) / _MAX_SHARE_OF_TIME)


def current(folder: RunFolder, logs: Sequence[LogFile]) -> Assessment | None:
    """What was published, if it is of these very logs or its supervisor is still at work."""
    path = folder.path / FILE
    try:
        age, stored = time.time() - path.stat().st_mtime, json.loads(path.read_bytes())
        run, source = Assessment.from_json(stored["assessment"]), _source(logs)
        if run.run_id != folder.id or stored["source"]["tracker"] != __version__:
            return None
        is_current = abs(age) < _FRESH_S if run.ended_at is None else stored["source"] == source
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return run if is_current else None


def _source(logs: Sequence[LogFile]) -> dict[str, object]:
    sizes = [log.size for log in logs if not log.is_edit]
    return {"tracker": __version__, "logs": len(sizes), "bytes": sum(sizes)}
