"""One drift: the splits that began together, and what the record shows of their reason."""

import math
from collections.abc import Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.divergence import Divergence
from tracker.analysis.findings import Severity
from tracker.analysis.topology.bonds import Split
from tracker.analysis.topology.sizes import Size, latest
from tracker.analysis.topology.slots import Frame
from tracker.detectors.training.precursors import OWN_DOING, SKIPPED, told
from tracker.runners.probe.gradient_marks import REAL

_MOST_GROUPS = 8
_MAX_PAST = 64  # divergences that have ended; beyond that, the oldest are joined


@dataclass(eq=False)
class Drift:
    splits: list[Split]
    deeds: dict[tuple[int, str], list[int]] = field(default_factory=dict)
    checkpoint: tuple[int, str] | None = None

    def __post_init__(self) -> None:
        self.step = min(split.step for split in self.splits)
        self.after = min(split.after for split in self.splits)
        copies = [copy for split in self.splits for copy in split.copies]
        self.parameters = tuple(dict.fromkeys(copy.name for copy in copies))
        self.involved = {copy.rank for copy in copies}
        self.culprits = set().union(*(split.outvoted for split in self.splits)) or self._doers()
        if self.culprits == self.involved:
            self.culprits = set()
        blamed = self.culprits if self.culprits and not self.splits[0].tie else self.involved
        self.ranks = tuple(sorted(blamed))
        self.later: dict[str, None] = {}  # parameters that it has spread to
        self.basis, self.reason = self.splits[0].basis, self._reason()
        self._open = list(self.splits)  # its own and later ones, until they mend
        self._past: list[Divergence] = []
        self._first_size = self._last_size = latest(split.size() for split in self.splits)

    def add(self, split: Split) -> None:
        """A later split that is part of the same fault."""
        names = (copy.name for copy in split.copies if copy.name not in self.parameters)
        self.later.update(dict.fromkeys(names))
        if split.ranks.isdisjoint(self.ranks):
            self.ranks = tuple(sorted({*self.ranks, *split.ranks}))
        self._open.append(split)

    def including(self, other: "Drift") -> "Drift":
        """A view of both as one. Neither is changed."""
        both = shallow_copy(self)
        both.later, both._open = dict(self.later), list(self._open)
        for split in other._open:
            both.add(split)
        return both

    def settle(self) -> None:
        """Put away the splits that have mended."""
        if not (mended := [split for split in self._open if split.mended]):
            return
        self._open = [split for split in self._open if not split.mended]
        self._last_size = latest(split.mended for split in mended if split.mended)
        self._past += self._divergences(mended)
        while len(self._past) > _MAX_PAST:
            self._join_oldest()

    def _join_oldest(self) -> None:
        first = self._past.pop(0)
        for index, other in enumerate(self._past):
            if (other.ranks, other.model) == (first.ranks, first.model):
                self._past[index] = first.joined(other)
                return

    def _divergences(self, splits: list[Split]) -> list[Divergence]:
        names: dict[tuple[tuple[int, ...], str, int, int | None], dict[str, None]] = {}
        for split in splits:
            if not (ranks := tuple(sorted(split.ranks.intersection(self.ranks)))):
                continue
            last = split.mended.step if split.mended else None
            for copy in split.copies if split.tie else split.classes[0][:1]:
                names.setdefault((ranks, copy.model, split.step, last), {})[copy.name] = None
        return [
            Divergence(list(ranks), model, list(own), first, last)
            for (ranks, model, first, last), own in names.items()
        ]

    def _doers(self) -> set[int]:
        """With no majority, the ranks that alone touched their weights just then."""
        deeds = self.deeds.items()
        return {
            r for (step, deed), who in deeds if step == self.step and deed in OWN_DOING for r in who
        }

    @property
    def severity(self) -> Severity:
        certain = any(split.basis.is_certain for split in self.splits)
        return Severity.ERROR if certain else Severity.WARNING

    @property
    def resolved(self) -> bool:
        return not self._open

    @property
    def when(self) -> str:
        if self.step == 0:
            return "before the first update"
        if self.after < self.step - 1:
            return f"between steps {phrases.step(self.after + 1)} and {phrases.step(self.step)}"
        return f"at step {phrases.step(self.step)}"

    def evidence(self, frames: Sequence[Frame]) -> dict[str, Any]:
        """`frames` are the latest steps, which give its size now."""
        size = latest([split.size(frames) for split in self._open] or [self._last_size])
        divergences = [*self._past, *self._divergences(self._open)]
        details = [_size_text(size, self._first_size), f"Held to be equal: {self.basis.value}."]
        if self.deeds:
            details.append(f"Just before: {phrases.listed(told(self.deeds), 4)}.")
        if self.checkpoint:
            step, path = self.checkpoint
            details.append(f"Last checkpoint before it: {path} (step {phrases.step(step)}).")
        if self.later:
            details.append(f"It has since spread to {phrases.listed(list(self.later))}.")
        if self.resolved:
            details.append("They have since become equal again.")
        groups = [sorted({copy.rank for copy in equal}) for equal in self.splits[0].classes]
        return {
            "reason": self.reason,
            "basis": self.basis.name.lower(),
            "groups": groups[:_MOST_GROUPS],
            "norm_difference": _finite(size.gap),
            "first_norm_difference": _finite(self._first_size.gap),
            "furthest_parameter": size.parameter,
            "last_equal_step": self.after if self.after >= 0 else None,
            "just_before": told(self.deeds),
            "last_checkpoint": self.checkpoint and self.checkpoint[1],
            "later_parameters": list(self.later),
            "differing": [vars(divergence) for divergence in divergences],
            "details": details,
        }

    def _reason(self) -> str:
        """One of `start`, `outside`, `skipped`, `gradients`, `update` and `unknown`."""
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


def _finite(gap: float) -> float | None:
    return gap if math.isfinite(gap) else None


def _size_text(size: Size, first: Size) -> str:
    at = f"At step {phrases.step(size.step)}"
    if not size.gap:
        return f"{at} the difference is too small to show in their norms."
    if math.isinf(size.gap):
        return f"{at} some of them hold NaN or infinity, in {size.parameter}."
    told = f"{at} their norms differ by up to {size.gap:.2g} of their size, in {size.parameter}"
    if f"{first.gap:.2g}" in (f"{size.gap:.2g}", "inf"):
        return f"{told}."
    return f"{told}; at step {phrases.step(first.step)} it was {first.gap:.2g}."
