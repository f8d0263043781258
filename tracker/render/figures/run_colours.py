"""Each run's colour. It is chosen when the run is first seen, and kept beside the store.

A hash of the id would give two of three runs one colour a quarter of the time, and a position in
the list would change whenever an older run is deleted or imported.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Sequence

from tracker.logs.folder import DataFolder
from tracker.render.figures.style import PALETTE
from tracker.store import RunRow
from tracker.store.files import StoreFiles


class RunColours:
    def __init__(self, data: DataFolder) -> None:
        self._path = StoreFiles.serving(data).folder / "colours.json"
        self._colours: dict[str, str] = {}
        # A file that is missing or damaged only means that the colours are chosen again.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            kept = json.loads(self._path.read_bytes()).items()
            self._colours = {run_id: colour for run_id, colour in kept if colour in PALETTE}

    def __getitem__(self, run_id: str) -> str:
        return self._colours.get(run_id, PALETTE[0])

    def assign(self, runs: Sequence[RunRow]) -> None:
        """A new run gets the colour that its project has gone longest without. Newest first."""
        if all(run.id in self._colours for run in runs):
            return
        old = [run for run in reversed(runs) if run.id in self._colours]
        new = [run for run in reversed(runs) if run.id not in self._colours]
        colours: dict[str, str] = {}
        last_used = dict.fromkeys(PALETTE, -1)
        by_project: dict[str | None, dict[str, int]] = defaultdict(dict)
        for turn, run in enumerate(old + new):
            own = by_project[run.project]
            colour = self._colours.get(run.id) or min(
                PALETTE, key=lambda one: (own.get(one, -1), last_used[one])
            )
            colours[run.id] = colour
            own[colour] = last_used[colour] = turn
        self._colours = colours
        with contextlib.suppress(OSError):
            self._path.write_text(json.dumps(colours))
