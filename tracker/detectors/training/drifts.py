"""One drift: the splits that began together, and what the record shows of their reason."""

import math
from dataclasses import dataclass, field
from typing import Any

from tracker import phrases
from tracker.detectors.topology.bonds import Basis, Split
from tracker.detectors.training.precursors import OWN_DOING, SKIPPED, told
from tracker.findings import Severity
from tracker.runners.probe.marks import REAL

_MOST_GROUPS = 8


@dataclass(eq=False)
class Drift:
    splits: list[Split]
    deeds: dict[tuple[int, str], list[int]] = field(default_factory=dict)
    checkpoint: tuple[int, str] | None = None
    later: set[str] = field(default_factory=set)  # parameters that it has spread to

    def __post_init__(self) -> None:
        self.step = min(split.step for split in self.splits)
        self.after = min(split.after for split in self.splits)
        copies = [copy for split in self.splits for copy in split.copies]
        self.parameters = tuple(dict.fromkeys(copy.name for copy in copies))
        self.involved = {copy.rank for copy in copies}
        self.culprits = set().union(*(split.outvoted for split in self.splits)) or self._doers()
        if self.culprits == self.involved:
            self.culprits = set()
        self.ranks = tuple(sorted(self.culprits or self.involved))
        self.open = list(self.splits)  # its own and later ones, until they mend
        self._evidence = self._describe()

    def _doers(self) -> set[int]:
        """With no majority, the ranks that alone touched their weights just then."""
        deeds = self.deeds.items()
        return {
            r for (step, deed), who in deeds if step == self.step and deed in OWN_DOING for r in who
        }

    @property
    def severity(self) -> Severity:
        doubtful = all(split.basis in (Basis.CANDIDATE, Basis.PRESUMED) for split in self.splits)
        return Severity.WARNING if doubtful else Severity.ERROR

    @property
    def resolved(self) -> bool:
        self.open = [split for split in self.open if not split.mended]
        return not self.open

    @property
    def when(self) -> str:
        if self.step == 0:
            return "before the first update"
        if self.after < self.step - 1:
            return f"between steps {self.after + 1} and {self.step}"
        return f"at step {self.step}"

    @property
    def reason(self) -> str:
        """One of `start`, `outside`, `skipped`, `gradients`, `update` and `unknown`."""
        return str(self._evidence["reason"])

    def evidence(self) -> dict[str, Any]:
        details = list(self._evidence["details"])
        if later := sorted(self.later - set(self.parameters)):
            details.append(f"It has since spread to {phrases.listed(later)}.")
        return self._evidence | {"details": details, "later_parameters": later}

    def _describe(self) -> dict[str, Any]:
        first, gap = self.splits[0], max(map(_norm_gap, self.splits))
        groups = [sorted({copy.rank for copy in equal}) for equal in first.classes]
        details = [
            f"Their norms differ by up to {gap:.2g} of their size."
            if gap
            else "The difference is too small to show in their norms.",
            f"Held to be equal: {first.basis.value}.",
        ]
        if self.deeds:
            details.append(f"Just before: {phrases.listed(told(self.deeds), 4)}.")
        if self.checkpoint:
            details.append("Last checkpoint before it: {1} (step {0}).".format(*self.checkpoint))
        return {
            "reason": self._reason(),
            "basis": first.basis.name.lower(),
            "groups": groups[:_MOST_GROUPS],
            "norm_difference": gap if math.isfinite(gap) else None,
            "last_equal_step": self.after if self.after >= 0 else None,
            "just_before": told(self.deeds),
            "last_checkpoint": self.checkpoint and self.checkpoint[1],
            "details": details,
        }

    def _reason(self) -> str:
        if self.step == 0:
            return "start"
        if self._doers() and self._doers() != self.involved:
            return "outside"
        if 0 < len(self.deeds.get((self.step, SKIPPED), ())) < len(self.involved):
            return "skipped"
        marks = [{copy.mark for copy in split.copies} for split in self.splits if split.exact]
        if any(len(distinct) > 1 for distinct in marks):
            return "gradients"
        if marks and all(min(distinct) >= REAL for distinct in marks):
            return "update"
        return "unknown"


def _norm_gap(split: Split) -> float:
    norms = [equal[0].norm for equal in split.classes]
    if not all(map(math.isfinite, norms)):
        return math.inf
    return (max(norms) - min(norms)) / (max(norms) or 1.0)
