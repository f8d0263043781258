"""Follows CUDA graphs: a replay is progress, and a capture must not be disturbed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ...core import Instrument, Probe
from ...device.cuda import capturing
from .phases import Phases

QUERY_TIMEOUT_S = 1.0  # how long a capture waits for the heartbeat to finish querying CUDA


class CudaGraphs(Instrument):
    name = "graphs"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.finished = 0  # captures and replays
        self.on_fork()

    def attach(self) -> None:
        self.probe.when_imported(self, "torch", self._hook)

    def on_fork(self) -> None:
        self._capturing: set[int] = set()  # the ids of the graphs
        self._querying = threading.Lock()

    def _hook(self, torch: Any) -> None:
        graph = torch.cuda.CUDAGraph
        self.probe.wrap_method(self, graph, "capture_begin", self._beginning, self._begun)
        self.probe.wrap(self, graph, "replay", after=self._replayed)
        self.probe.wrap_method(self, graph, "capture_end", lambda *_: None, self._ended)

    def _beginning(self, graph: Any, *_: Any) -> None:
        self._capturing.add(id(graph))
        if self._querying.acquire(timeout=QUERY_TIMEOUT_S):
            self._querying.release()

    def _begun(self, graph: Any, _: None) -> None:
        if not capturing():  # it has raised
            self._capturing.discard(id(graph))

    def _ended(self, graph: Any, _: None) -> None:
        self._capturing.discard(id(graph))
        self.finished += 1

    def _replayed(self, *_: Any, **__: Any) -> None:
        self.finished += 1
        self.probe.instrument(Phases).follow_stream()  # the warm-up was on another

    @contextlib.contextmanager
    def between_captures(self) -> Iterator[bool]:
        """Whether another thread may ask CUDA about events and streams, until the block ends."""
        with self._querying:
            yield not self._capturing
