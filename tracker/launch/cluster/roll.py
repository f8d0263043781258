"""What one node knows of the others: who leads, who is missed, and whether to end the job."""

from collections.abc import Mapping

from tracker.launch.cluster.pulses import FOLLOWER, Pulse, Stage

QUIET_S = 30.0  # a node that has been silent for this long no longer leads, and is not waited for
VANISHED_S = 120.0
_LONGEST_ROUND_S = 10.0


class Roll:
    """Silence counts only over rounds in which the storage has worked, and on this node's clock."""

    def __init__(self, own: Pulse, within: str | None = None) -> None:
        self.pulses: dict[str, Pulse] = {}
        self.kill: str | None = None  # the reason that another node gave
        self.alarms = 0  # that other nodes have raised since this one first saw them
        self._node, self._launch, self._within = own.node, own.launch, within
        self._silence: dict[str, float] = {}
        self._called_at: float | None = None

    def call(self, listed: Mapping[str, Pulse], now: float) -> None:
        is_first = self._called_at is None
        elapsed = min(0.0 if self._called_at is None else now - self._called_at, _LONGEST_ROUND_S)
        newest = max((pulse.stored_at for pulse in listed.values()), default=0.0)
        pulses, silence = dict(self.pulses), {n: s + elapsed for n, s in self._silence.items()}
        for node, pulse in listed.items():
            known = pulses.get(node)
            if known is not None and pulse.parcels <= known.parcels:
                continue
            pulses[node], silence[node] = pulse, newest - pulse.stored_at if is_first else 0.0
            if node != self._node and (pulse.launch == self._launch or node == self._within):
                self.kill = self.kill or pulse.kill or None
                self.alarms += pulse.alarms - (known or pulse).alarms
        self.pulses, self._silence, self._called_at = pulses, silence, now

    @property
    def leader(self) -> str | None:
        present = (node for node, pulse in self.pulses.items() if pulse.stage is not Stage.GONE)
        heard = [node for node in present if self._silence.get(node, 0.0) < QUIET_S]
        return min((n for n in (*heard, self._node) if not n.startswith(FOLLOWER)), default=None)

    @property
    def has_followers(self) -> bool:
        return any(node.startswith(FOLLOWER) for node in self.running())

    def running(self) -> dict[str, float]:
        """The other nodes whose job has not ended, each with the seconds since its last pulse."""
        return {
            node: self._silence.get(node, 0.0)
            for node, pulse in self.pulses.items()
            if pulse.stage is Stage.RUNNING and node != self._node
        }
