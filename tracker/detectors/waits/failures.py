"""How each process ended badly, and whether that was its own doing."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from tracker.analysis.state import Node, Process
from tracker.runners.probe.events import Event

SWEEP_S = 1.0  # a scheduler may signal a rank this long before the supervisor has heard of it
SHUTDOWN_S = 120.0

_INTERRUPTIONS = ("KeyboardInterrupt", "SignalException")
_REPORTS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_LOST_PEER = re.compile(
    r"connection (was )?(closed|reset|refused)|broken pipe|socket (unexpectedly )?closed"
    r"|remote process exit|ncclRemoteError|communicator was aborted|pair closure"
    r"|failed to (recv|pass monitoredBarrier)|connectFullMesh|timed out|(wait|read|socket) timeout",
    re.IGNORECASE,
)
_IN_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d|torch.distributed|^Dist[A-Z]", re.IGNORECASE)


class Origin(IntEnum):
    OWN = 0
    TERMINATED = 1  # as a launcher ends the survivors, but so may anyone
    ECHO = 2  # it lost a peer, or gave up waiting for one


@dataclass(frozen=True, eq=False)
class Failure:
    process: Process
    code: int | None
    exception: Event | None
    time: float  # on its own host

    @property
    def origin(self) -> Origin:
        if self.exception is not None:
            message, trace = self.exception.get("message", ""), self.exception.get("traceback", "")
            # The error of a data store can read the same; only the last lines show whose it is.
            context = "\n".join([self.exception["error"], message, *trace.splitlines()[-6:]])
            lost = _LOST_PEER.search(message) and _IN_A_COLLECTIVE.search(context)
            return Origin.ECHO if lost or self.exception["error"] in _REPORTS else Origin.OWN
        terminated = self.code in (-signal.SIGTERM, 128 + signal.SIGTERM)
        return Origin.TERMINATED if terminated else Origin.OWN

    @property
    def step(self) -> int:
        return int((self.exception or {}).get("step", self.process.steps + 1))

    def was_asked_for(self, nodes: Sequence[Node], interruptions: list[tuple[str, float]]) -> bool:
        """Ctrl-C, a scheduler's signal and tracker's own kill are no crash."""
        if is_interruption(self.exception) or self.code == -signal.SIGINT:
            return True
        raised = self.exception is not None and not re.search(
            r"signal|SIG[A-Z]{3}", self.exception.get("message", "")
        )
        own = self.process.node
        # Ending one node takes down the ranks of the others, by clocks that cannot be compared.
        if self.origin is not Origin.OWN and any(
            node is not own and _was_ended(node) for node in nodes
        ):
            return True
        host, kill = own.host, own.kill
        moments = [(host, e["time"]) for e in own.signals if e["number"] in _ENDING or not raised]
        moments += interruptions
        if host != self.process.host and (kill or moments):  # clocks cannot tell, then
            return not (raised and self.origin is Origin.OWN)
        if kill and self.time >= kill["time"]:
            return True
        margin = 0 if raised and self.origin is Origin.OWN else SWEEP_S
        return any(
            h == self.process.host and -margin <= self.time - t <= SHUTDOWN_S for h, t in moments
        )


def _was_ended(node: Node) -> bool:
    return node.kill is not None or any(event["number"] in _ENDING for event in node.signals)


def is_interruption(exception: Event | None) -> bool:
    return exception is not None and exception["error"] in _INTERRUPTIONS
