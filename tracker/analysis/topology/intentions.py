"""Notices that replicas are meant to drift: under local SGD, `Join`, or averaging by hand."""

from collections import Counter
from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.state import AlignedStep


class Intentions:
    def __init__(self) -> None:
        self._drift: tuple[int, str] | None = None
        # Ranks whose weights the script has set to the same values between two steps.
        self.averaging: set[int] = set()

    @property
    def copies_agree(self) -> bool:
        """Whether equal step numbers are the same iteration, with the same weights."""
        return self._drift is None

    def see(self, step: AlignedStep) -> None:
        events = {rank: own.event for rank, own in step.ranks.items()}
        if self._drift is None:
            if any("local_sgd" in event for event in events.values()):
                self._drift = step.number, "under local SGD they are meant to drift"
            elif why := next((e["unsettled"] for e in events.values() if "unsettled" in e), None):
                self._drift = step.number, why
            elif len({event.get("joins") for event in events.values()}) > 1:
                self._drift = step.number, "after Join, the ranks have taken unequal steps"
        edits = {r: e["edited"] for r, e in events.items() if "edited" in e and "restored" not in e}
        if len(edits) > 1:
            counts = Counter(edits.values())
            alike = {rank for rank, digest in edits.items() if counts[digest] > 1}
            # Replicas that clamp their weights also edit them alike, but share their gradients.
            gradients = {events[rank].get("gradients") for rank in alike}
            if len(alike) == len(events) and len(gradients) > 1:
                self.averaging |= alike

    def not_checked(self) -> Iterator[str]:
        if self._drift is not None:
            first, why = self._drift
            yield f"whether copies agree, from step {phrases.step(max(first, 1))} on: {why}."
