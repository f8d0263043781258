"""What `replica_desync` and `tied_weight_desync` share: following a divergence, and its cause."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Divergence, Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.steps import Step
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.replicas import Basis, NormGap, Split
from tracker.analysis.topology.tensors import Snapshot
from tracker.detectors.base import TopologyDetector
from tracker.detectors.divergence import when_diverged
from tracker.runners.probe.checksums.gradient_marks import REAL
from tracker.runners.probe.events import Event, SavedEvent

# The kinds of fault that can make equal weights diverge, the nearest cause first.
CAUSES = (
    "hyperparameter_desync",
    "overflow_disagreement",
    "collective_mismatch",
    "optimizer_desync",
    "stale_checkpoint",
    "inexact_resume",
    "stale_gradients",
    "frozen_parameters",
    "non_finite",
)
IF_INTENDED = "If they are meant to differ, pass --shards."

MAX_DRIFTS = 16
_MAX_SIDES = 8
_MAX_ENDED = 64  # divergences; beyond that, the oldest are joined
_MAX_SAVES = 4096
_RECENT_STEPS = 2

_LOADED = "loaded a state dict"
_EDITED = "changed the weights outside the optimizer"
_CAST = "cast parameters"
_SKIPPED = "skipped the update"

Actions = dict[tuple[int, str], list[int]]  # by step and action, the ranks that took it


class Drift:
    """One fault: the splits that began together, and the later ones that it has spread to."""

    def __init__(
        self,
        splits: list[Split],
        recent: Sequence[AlignedStep] = (),
        checkpoint: SavedEvent | None = None,
    ) -> None:
        """`recent` are the steps up to the one at which they began."""
        self.splits, self._checkpoint = splits, checkpoint
        self.step = min(split.step for split in splits)
        self.basis = splits[0].basis
        self._last_equal = min(split.last_equal_step for split in splits)
        replicas = [replica for split in splits for replica in split.replicas]
        names = (name for one in replicas for name in one.parameter.flattens or [one.name])
        self.parameters = tuple(dict.fromkeys(names))
        self.is_of_masters = all(replica.parameter.master for replica in replicas)
        self.later_parameters: dict[str, None] = {}
        self.involved = {replica.rank for replica in replicas}
        self._actions = actions = _recent_actions(recent, self.involved)
        # With no majority, the ranks that alone touched their weights just then.
        edits = (actions.get((self.step, one), ()) for one in (_LOADED, _EDITED, _CAST))
        editors = set[int]().union(*edits)
        culprits = set().union(*(split.minority for split in splits)) or editors
        self.culprits = set() if culprits == self.involved else culprits
        blamed = self.culprits if self.culprits and not splits[0].tie else self.involved
        self.ranks = tuple(sorted(blamed))
        self.reason = self._reason(editors, recent[-1] if recent else None)
        is_certain = any(split.basis.is_certain for split in splits)
        self.severity = Severity.ERROR if is_certain else Severity.WARNING
        self._open = list(splits)  # its own and later ones, until they are resolved
        self._ended: list[Divergence] = []
        self._first_gap = self._last_gap = _latest(split.gap() for split in splits)

    def _reason(self, editors: set[int], began: AlignedStep | None) -> str:
        if self.step == 0:
            return "start"
        if editors not in (set(), self.involved):
            return "outside"
        if 0 < len(self._actions.get((self.step, _SKIPPED), ())) < len(self.involved):
            return "skipped"
        marks = [{one.mark for one in split.replicas} for split in self.splits if split.is_exact]
        if not marks and began and all(own.gradients_digest for own in began.ranks.values()):
            if began.have_unequal_gradients(self.involved):
                return "gradients"
            later = (one.mark for split in self.splits for one in split.replicas)
            return "update" if min(later) >= REAL else "unknown"
        if any(len(distinct) > 1 for distinct in marks):
            return "gradients"
        if marks and all(min(distinct) >= REAL for distinct in marks):
            return "update"
        return "unknown"

    def add(self, split: Split) -> None:
        """A later split that is part of the same fault."""
        names = (name for one in split.replicas for name in one.parameter.flattens or [one.name])
        self.later_parameters.update(dict.fromkeys(n for n in names if n not in self.parameters))
        if split.ranks.isdisjoint(self.ranks):
            self.ranks = tuple(sorted({*self.ranks, *split.ranks}))
        self._open.append(split)

    def including(self, other: "Drift") -> "Drift":
        """A view of both as one. Neither is changed."""
        both = copy.copy(self)
        both.later_parameters, both._open = dict(self.later_parameters), list(self._open)
        for split in other._open:
            both.add(split)
        return both

    def close_resolved(self) -> None:
        if not (resolved := [split for split in self._open if split.resolved]):
            return
        self._open = [split for split in self._open if not split.resolved]
        self._last_gap = _latest(split.resolved for split in resolved if split.resolved)
        self._ended += self._divergences(resolved)
        while len(self._ended) > _MAX_ENDED:
            oldest = self._ended.pop(0)
            for n, other in enumerate(self._ended):
                if (other.ranks, other.model) == (oldest.ranks, oldest.model):
                    self._ended[n] = oldest.joined(other)
                    break

    def _divergences(self, splits: list[Split]) -> list[Divergence]:
        names: dict[tuple[tuple[int, ...], str, int, int | None], dict[str, None]] = {}
        for split in splits:
            if not (ranks := tuple(sorted(split.ranks.intersection(self.ranks)))):
                continue
            last = split.resolved.step if split.resolved else None
            for replica in split.replicas if split.tie else split.sides[0][:1]:
                key = ranks, replica.parameter.model, split.step, last
                names.setdefault(key, {})[replica.name] = None
        return [
            Divergence(list(ranks), model, list(own), first, last)
            for (ranks, model, first, last), own in names.items()
        ]

    @property
    def resolved(self) -> bool:
        return not self._open

    @property
    def when(self) -> str:
        return when_diverged(self.step, self._last_equal)

    def evidence(self, snapshots: Sequence[Snapshot]) -> dict[str, Any]:
        """`snapshots` are the latest steps, which give its size now."""
        gap = _latest([split.gap(snapshots) for split in self._open] or [self._last_gap])
        actions = [
            f"{phrases.ranks(ranks)} {action} (step {phrases.step(step)})"
            for (step, action), ranks in self._actions.items()
        ]
        details = [_gap_text(gap, self._first_gap)]
        if actions:
            details.append(f"Just before that, {phrases.listed(actions, 4)}.")
        if saved := self._checkpoint:
            step = phrases.step(saved.step)
            details.append(f"The last checkpoint before that is {saved.path} (step {step}).")
        if self.later_parameters:
            details.append(f"It has since spread to {phrases.listed([*self.later_parameters])}.")
        if self.resolved:
            details.append("They have since become equal again.")
        sides = self.splits[0].sides[:_MAX_SIDES]
        return {
            "reason": self.reason,
            "basis": self.basis.name.lower(),
            "groups": [sorted({replica.rank for replica in side}) for side in sides],
            "norm_difference": _finite(gap.gap),
            "first_norm_difference": _finite(self._first_gap.gap),
            "furthest_parameter": gap.parameter,
            "last_equal_step": self._last_equal if self._last_equal >= 0 else None,
            "just_before": actions,
            "last_checkpoint": saved and saved.path,
            "later_parameters": list(self.later_parameters),
            "differing": [vars(one) for one in (*self._ended, *self._divergences(self._open))],
            "details": details,
        }


class DriftDetector(TopologyDetector):
    """Gathers the topology's splits into drifts. A subclass picks its splits and words them."""

    EVENTS = (SavedEvent,)
    OF_TIES: bool

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self.drifts: list[Drift] = []
        self._version = topology.version
        self._recent: deque[AlignedStep] = deque(maxlen=_RECENT_STEPS + 1)
        # What `_recent` was at each divergence that still waits for a step with detail.
        self._before_detail: dict[int, list[AlignedStep]] = {}
        self._saves: deque[SavedEvent] = deque(maxlen=_MAX_SAVES)
        self._suspects: dict[Split, str] = {}
        self._suspected: Drift | None = None

    def select(self, splits: list[Split]) -> list[Split]:
        """Those of a step's new splits that this detector reports."""
        return [split for split in splits if split.tie == self.OF_TIES]

    def describe(self, drift: Drift, suspicion: str = "") -> Finding:
        """`suspicion` says why tensors that nothing confirms seem to be replicas."""
        raise NotImplementedError

    def see_event(self, process: Process, event: Event) -> None:
        if isinstance(event, SavedEvent) and process.rank is not None:
            self._saves.append(SavedEvent(step=event.step, path=event.path))  # without its tensors

    def see_step(self, step: AlignedStep) -> None:
        self._recent.append(step)
        if self._version != self.topology.version:
            self._see_splits()
        if (waiting := self.topology.diverged_without_detail) or self._before_detail:
            known = {step.number: list(self._recent)} | self._before_detail
            self._before_detail = {one.step: known[one.step] for one in waiting.values()}

    def _see_splits(self) -> None:
        self._version = self.topology.version
        for drift in self.drifts:
            drift.close_resolved()
        confirmed = (split for split in self.topology.splits if split.basis is not Basis.CANDIDATE)
        self._add(self.select([split for split in confirmed if not self._is_silenced(split)]))

    def _is_silenced(self, split: Split) -> bool:
        kind = "tied_weight_desync" if split.tie else "replica_desync"
        return all(is_silenced(self.attempt.run, kind, side[0].name) for side in split.sides)

    def _add(self, splits: list[Split]) -> None:
        """A split is part of an earlier drift unless it shows that other ranks have diverged."""
        drifts, new = self.drifts, defaultdict(list)
        for split in splits:
            earlier = (d for d in drifts if d.step <= split.step and split.ranks & {*d.ranks})
            if drift := next(earlier, drifts[-1] if len(drifts) >= MAX_DRIFTS else None):
                drift.add(split)
            else:
                new[split.step].append(split)
        for step, together in sorted(new.items()):
            is_exact = step and all(split.is_exact for split in together)
            recent = self._recent if is_exact else self._before_detail.get(step, ())
            saves = (save for save in self._saves if save.step <= together[0].last_equal_step)
            checkpoint = max(saves, key=lambda save: (save.step, save.path), default=None)
            drifts.append(Drift(together, recent, checkpoint))

    def findings(self, now: float) -> Iterator[Finding]:
        drifts = list(self.drifts)
        if drift := self._suspected_drift():
            # A suspicion adds no second finding to a certain drift that began no later.
            for n, other in enumerate(drifts):
                if other.step <= drift.step and other.severity is not drift.severity:
                    drifts[n] = other.including(drift)
                    break
            else:
                found = self.describe(drift, self._suspects[drift.splits[0]])
                yield replace(found, advice=f"{found.advice} {IF_INTENDED}", key="suspected")
        yield from map(self.describe, drifts)

    def _suspected_drift(self) -> Drift | None:
        if (suspects := self.topology.suspects.found()) != self._suspects:
            self._suspects, self._suspected = suspects, None
            if own := [s for s in suspects if s.tie == self.OF_TIES and not self._is_silenced(s)]:
                self._suspected = Drift([split for split in own if split.step == own[0].step])
                for later in (split for split in own if split.step != own[0].step):
                    self._suspected.add(later)
        return self._suspected

    def finding(self, drift: Drift, summary: str, advice: str) -> Finding:
        return Finding(
            kind=self.KINDS[0].name,
            severity=drift.severity,
            summary=summary,
            advice=advice,
            step=drift.step,
            ranks=drift.ranks,
            parameters=(*drift.parameters, *drift.later_parameters),
            evidence=drift.evidence(self.topology.snapshots),
            key=str(drift.step),
            resolved=drift.resolved,
        )


def _recent_actions(steps: Iterable[AlignedStep], ranks: set[int]) -> Actions:
    actions: Actions = defaultdict(list)
    for before, step in pairwise(steps):
        present = sorted(ranks & step.ranks.keys() & before.ranks.keys())
        passes = {r: 1 if (n := step.ranks[r].event.backwards) is None else n for r in present}
        fewest = min(passes.values(), default=1)
        for rank in present:
            for action in _actions(before.ranks[rank], step.ranks[rank]):
                actions[step.number, action].append(rank)
            if passes[rank] > fewest:
                actions[step.number, "ran more backward passes than the others"].append(rank)
    return actions


def _actions(before: Step, step: Step) -> Iterator[str]:
    if step.event.restored:
        yield _LOADED
    elif step.event.edited:  # a load also shows as an edit
        yield _EDITED
    if step.overflow:
        yield _SKIPPED
    if step.table is before.table:
        return
    earlier = {(p.model, p.name): p for p in before.table.parameters}
    kept = [(old, p) for p in step.table.parameters if (old := earlier.get((p.model, p.name)))]
    if len(kept) < len(step.table.parameters):
        yield "added parameters"
    if any(old.dtype != new.dtype for old, new in kept):
        yield _CAST
    if any(new.trainable and not old.trainable for old, new in kept):
        yield "unfroze parameters"
    if any(old.trainable and not new.trainable for old, new in kept):
        yield "froze parameters"
    if any(old.optimizer != new.optimizer for old, new in kept):
        yield "changed which parameters the optimizer holds"


def _latest(gaps: Iterable[NormGap]) -> NormGap:
    """The largest at the last step that has any."""
    return max(gaps, key=lambda one: (one.step, one.gap))


def _finite(gap: float) -> float | None:
    return gap if math.isfinite(gap) else None


def _gap_text(now: NormGap, first: NormGap) -> str:
    at = f"At step {phrases.step(now.step)}"
    if not now.gap:
        return f"{at} the difference is too small to show in their norms."
    if math.isinf(now.gap):
        return f"{at} {now.parameter} holds NaN or infinity on some ranks."
    text = f"{at} the largest relative difference in norm is {now.gap:.2g}, in {now.parameter}."
    if f"{first.gap:.2g}" in (f"{now.gap:.2g}", "inf"):
        return text
    return f"{text} At step {phrases.step(first.step)} it was {first.gap:.2g}."
