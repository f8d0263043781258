"""Lets a DataLoader's forked workers say which random generators they draw from, in what state."""

from __future__ import annotations

import pickle
import sys
import zlib
from typing import Any

from ..script.reachable import reachable

SLOT_BYTES = 1024  # for each worker
MAX_GENERATORS, MAX_NAME = 8, 80
MAX_OBJECTS = 400  # of the search through a dataset's attributes
# By the first, a generator may have been seeded anew, which looks like a draw.
WATCHED_BATCH = 2


class WorkerGenerators:
    """Made before the workers are forked, so that they share its memory."""

    def __init__(self, workers: int) -> None:
        import mmap

        self._workers = workers
        self._shared = mmap.mmap(-1, workers * SLOT_BYTES)
        self._batches = 0
        self._before: dict[str, int] = {}

    def before_fetch(self, fetcher: Any, *args: Any, **kwargs: Any) -> None:
        """In a worker, as is `after_fetch`."""
        self._batches += 1
        if self._batches == WATCHED_BATCH:
            self._before = _states(fetcher)

    def after_fetch(self, batch: Any, fetcher: Any, *args: Any, **kwargs: Any) -> None:
        before, self._before = self._before, {}
        if before and (worker := sys.modules["torch"].utils.data.get_worker_info()):
            drawn = [(n, new) for n, new in _states(fetcher).items() if before.get(n, new) != new]
            lines = "".join(f"{state} {name}\n" for name, state in drawn[:MAX_GENERATORS])
            text, start = lines.encode("ascii", "replace"), worker.id % self._workers * SLOT_BYTES
            self._shared[start : start + len(text)] = text

    def read(self) -> dict[str, list[int]]:
        """The states of the generators that every worker has drawn from."""
        states: dict[str, list[int]] = {}
        for start in range(0, len(self._shared), SLOT_BYTES):
            *lines, _ = self._shared[start : start + SLOT_BYTES].decode("ascii").split("\n")
            for state, _, name in (line.partition(" ") for line in lines):
                if state.isdigit():
                    states.setdefault(name, []).append(int(state))
        return {name: own for name, own in states.items() if len(own) == self._workers}


def _states(fetcher: Any) -> dict[str, int]:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    states = {"torch": torch.get_rng_state().tolist(), "random": sys.modules["random"].getstate()}
    if numpy is not None:
        states["numpy.random"] = numpy.get_state(legacy=False)
    roots = [("dataset", fetcher.dataset), ("collate_fn", fetcher.collate_fn)]
    for name, one, _ in reachable(roots, MAX_OBJECTS):
        if type(one) is sys.modules["random"].Random:
            states[name] = one.getstate()
        elif type(one) is torch.Generator and one.device.type == "cpu":
            states[name] = one.get_state().tolist()
        elif numpy is not None and type(one) is numpy.RandomState:
            states[name] = one.get_state(legacy=False)
        elif numpy is not None and type(one) is numpy.Generator:
            states[name] = one.bit_generator.state
    return {name[-MAX_NAME:]: zlib.crc32(pickle.dumps(one)) for name, one in states.items()}
