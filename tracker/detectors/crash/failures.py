"""Which processes ended badly, in what order, and whether that was their own doing."""

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tracker.analysis.state import Node, Place, Process
from tracker.runners.probe.events import (
    Event,
    ExceptionEvent,
    ExitEvent,
    HandoverEvent,
    ReapedEvent,
)

SIGNAL_LEAD_S = 1.0  # a scheduler may signal a rank this long before it signals the supervisor
SHUTDOWN_S = 120.0

_INTERRUPTIONS = ("KeyboardInterrupt", "SignalException")
_LAUNCHER_ERRORS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_LOST_PEER = re.compile(
    r"connection (was )?(closed|reset|refused)|broken pipe|socket (unexpectedly )?closed"
    r"|remote process exit|ncclRemoteError|communicator was aborted|pair closure"
    r"|failed to (recv|pass monitoredBarrier)|connectFullMesh|timed out|(wait|read|socket) timeout",
    re.IGNORECASE,
)
_IN_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d|torch.distributed|^Dist[A-Z]", re.IGNORECASE)


class Origin(Enum):
    OWN = auto()
    TERMINATED = auto()  # as a launcher ends the survivors, but so may anyone
    PEER = auto()  # it lost a peer, or gave up waiting for one


@dataclass(frozen=True, eq=False)
class Failure:
    process: Process
    code: int | None
    exception: ExceptionEvent | None
    time: float  # on its own host

    @property
    def rank(self) -> int:
        return self.process.rank or 0

    @property
    def step(self) -> int:
        return (self.exception.step if self.exception else None) or self.process.steps + 1

    @property
    def origin(self) -> Origin:
        if (raised := self.exception) is None:
            terminated = self.code in (-signal.SIGTERM, 128 + signal.SIGTERM)
            return Origin.TERMINATED if terminated else Origin.OWN
        # The error of a data store can read the same; only the last lines show whose it is.
        context = "\n".join([raised.error, raised.message, *raised.traceback.splitlines()[-6:]])
        lost = _LOST_PEER.search(raised.message) and _IN_A_COLLECTIVE.search(context)
        return Origin.PEER if lost or raised.error in _LAUNCHER_ERRORS else Origin.OWN

    def was_requested(self, nodes: Sequence[Node], interruptions: list[tuple[str, float]]) -> bool:
        """Ctrl-C, a scheduler's signal and tracker's own kill are no crash."""
        exception, node, host = self.exception, self.process.node, self.process.host
        if (exception and exception.error in _INTERRUPTIONS) or self.code == -signal.SIGINT:
            return True
        # Ending one node takes down the ranks of the others, by clocks that cannot be compared.
        ended = (n for n in nodes if n.kill or any(s.number in _STOP_SIGNALS for s in n.signals))
        if self.origin is not Origin.OWN and any(other is not node for other in ended):
            return True
        raised = exception is not None and not re.search(r"signal|SIG[A-Z]{3}", exception.message)
        is_own_error = raised and self.origin is Origin.OWN
        signals = [one for one in node.signals if one.number in _STOP_SIGNALS or not raised]
        moments = [(node.host, one.time) for one in signals] + interruptions
        if node.host != host and (node.kill or moments):  # clocks cannot tell, then
            return not is_own_error
        if node.kill and self.time >= node.kill.time:
            return True
        margin = 0 if is_own_error else SIGNAL_LEAD_S
        return any(h == host and -margin <= self.time - t <= SHUTDOWN_S for h, t in moments)


class Failures:
    """Joins what a process, its launcher and the supervisor each say of its end."""

    EVENTS = (ExceptionEvent, ExitEvent, ReapedEvent, HandoverEvent)

    def __init__(self) -> None:
        self._exceptions: dict[Process, ExceptionEvent] = {}
        self._exits: dict[Process, ExitEvent | HandoverEvent] = {}
        self._reaped: dict[Place, ReapedEvent] = {}
        self._launcher_order: dict[Place, int] = {}

    @property
    def any_process_ended(self) -> bool:
        return bool(self._exceptions or self._exits or self._reaped)

    def see(self, process: Process, event: Event) -> None:
        match event:
            case ReapedEvent():
                self._reaped[process.beside(event.pid)] = event
            case ExitEvent() | HandoverEvent():
                self._exits[process] = event
            case ExceptionEvent():
                self._exceptions[process] = event
                for order, child in enumerate(event.children):
                    self._launcher_order[process.beside(child.pid)] = order

    def among(self, processes: Iterable[Process], nodes: list[Node]) -> list[Failure]:
        interruptions = [
            (process.host, event.time - SHUTDOWN_S / 2)  # it raises once its ranks have ended
            for process, event in self._exceptions.items()
            if process.rank is None and event.error in _INTERRUPTIONS
        ]
        failures = filter(None, map(self._failure, processes))
        return [one for one in failures if not one.was_requested(nodes, interruptions)]

    def _failure(self, process: Process) -> Failure | None:
        exception, exited = self._exceptions.get(process), self._exits.get(process)
        if isinstance(exited, HandoverEvent):
            return None
        reaped = self._reaped.get(process.place)
        code = reaped.code if reaped else None
        if process.place in self._launcher_order:
            code = process.exit_code
        if code is None or process.was_dismissed:
            code = exited.code if exited else None
        if exception and not exception.handled and code != 0:
            return Failure(process, code, exception, exception.time)
        if code == 0 or not (exited or reaped or code):
            return None
        if code is None and not (process.node.ended and process.node.ended.code):
            return None  # os._exit(0) leaves no more trace than a kill does
        if exception and (exception.step or 0) <= process.steps:
            exception = None  # it went on from there
        last = exception or exited or reaped
        return Failure(process, code, exception, last.time if last else 0.0)

    def first(self, failures: list[Failure]) -> Failure:
        """By the clock within a host, and by step between hosts."""
        firsts: dict[str, Failure] = {}
        for failure in sorted(failures, key=self._moment):
            firsts.setdefault(failure.process.host, failure)
        return min(firsts.values(), key=lambda one: (one.step, one.rank))

    def _moment(self, failure: Failure) -> tuple[float, int]:
        """A launcher's first failure came before the others, though it was seen to end later."""
        if self._launcher_order.get(failure.process.place) == 0 and failure.exception is None:
            return 0.0, failure.rank
        return failure.time or float("inf"), failure.rank
