"""Decides whether a copy is stale, and in which way. Only what the script did to it tells."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from statistics import median

import numpy as np

from tracker.detectors.stale_copy.history import RECENT, CopyHistory, Moment, words_in
from tracker.detectors.stale_copy.matching import Matching, Matchings
from tracker.detectors.stale_copy.trained import TrainedWeights, drifts, first_changes

# For how many steps a stale value must have been in use. While a job runs, a refresh may yet come.
MIN_STEPS, LIVE_STEPS, LIVE_STEPS_IF_POLLING, LIVE_STEPS_IF_UNSURE = 8, 32, 128, 1000
OVERDUE = 3  # times its longest wait so far
MIN_ROUNDED_REFRESHES = 16

_SPACINGS = {"bfloat16": 2.0**-8, "float16": 2.0**-11}  # between values, relative to their size
# The drift that a healthy copy may not show. A slow average loses updates even in float32.
_HIDDEN = dict.fromkeys(("float64", "float32", "float16"), 2e-3) | {"bfloat16": 2.0**-8}
_HIDDEN_IF_QUANTISED = 0.1

FROZEN_WORDS = {"ref", "reference", "frozen", "pretrained", "sft", "anchor", "initial", "prior"}
FROZEN_WORDS |= {"best", "champion", "incumbent", "baseline", "opponent", "opponents"}
FROZEN_WORDS |= {"league", "past"}
AVERAGE_WORDS = {"ema", "averaged", "polyak", "momentum", "shadow"}
_FOLLOWER_WORDS = {"target", "rollout", "engine"}
_ACTING_WORDS = {"act", "actor", "policy", "generate", "generator", "sample", "sampler", "rollouts"}


class Fault(StrEnum):
    PARTIAL = "partial"
    UNCHANGED = "unchanged"  # by its refreshes
    STOPPED = "stopped"
    ROUNDED = "rounded"
    LEFT_OUT = "left_out"
    NEVER = "never"


@dataclass(frozen=True)
class Verdict:
    fault: Fault
    step: int
    stale: dict[int, list[int]]  # the trained parameters that have moved, by position in the copy
    is_certain: bool = True
    last_update: int | None = None
    period: int | None = None


def hidden_by_rounding(dtype: str, shape: Sequence[int]) -> float:
    """A matrix has values near zero, which show the least change. A norm's gains do not."""
    size = math.prod(shape) if len(shape) > 1 else 1
    return _HIDDEN.get(dtype, _HIDDEN_IF_QUANTISED) * 4 / math.sqrt(max(size, 16))


class Judge:
    """Of one copy, as things stand."""

    def __init__(
        self, copy: CopyHistory, trained: TrainedWeights, matchings: Matchings, is_over: bool
    ) -> None:
        assert copy.start is not None
        self.copy, self._trained, self._matchings, self._is_over = copy, trained, matchings, is_over
        self._step = trained.step_of
        self._start, self._now = self._step(copy.start), self._step(copy.uses[-1])
        self._is_remote = not copy.uses[-1].step
        self._is_called_frozen = not FROZEN_WORDS.isdisjoint(copy.words)

    def _steps(self, moments: Iterable[Moment]) -> list[int]:
        return sorted(set(map(self._step, moments)))

    @cached_property
    def matching(self) -> Matching:
        return self._matchings.of(self.copy)

    @cached_property
    def updates(self) -> list[int]:
        return self._steps(self.copy.updates)

    def verdict(self, sibling: "Judge | None") -> Verdict | None:
        """`sibling` is a copy of its kind that began as it did, and has changed since."""
        if self._now - self._start < MIN_STEPS or self.copy.has_adapters:
            return None
        if self.copy.updates:
            return self._rounded() or self._partial() or self._stopped()
        return self._unchanged() if self.copy.futile else self._never(sibling)

    def _has_lasted(self, since: int, live: int = LIVE_STEPS) -> bool:
        return self._now - since >= (MIN_STEPS if self._is_over else live)

    def _first_use(self, due: int) -> int:
        """Between two readings that are several uses apart, it is taken to be used when due."""
        uses = self.copy.uses
        at = min(bisect_left(uses, due, key=self._step), len(uses) - 1)
        return self._step(uses[at]) if not at or uses[at].uses - uses[at - 1].uses <= 1 else due

    def _behind(
        self, positions: Iterable[int], since: int, until: int
    ) -> tuple[dict[int, list[int]], float]:
        """Those whose sources have moved by more than rounding can hide, with their layers' others.

        Also the first step that began with a newer value of any.
        """
        snapshots, count = self._trained.between(since, until), len(self._trained.parameters)
        changes, moved = first_changes(snapshots, since, count), drifts(snapshots, count)
        rows, sources = self.copy.description.rows, self.matching.sources
        stale = {
            at: own
            for at in positions
            if self.copy.used[at]
            and (own := [n for n in sources.get(at, ()) if changes[n] < math.inf])
        }
        layers = {
            rows[at].name.rpartition(".")[0]
            for at, own in stale.items()
            if moved[own].max() >= self._hidden_drift(at)
        }
        stale = {at: own for at, own in stale.items() if rows[at].name.rpartition(".")[0] in layers}
        return stale, min((changes[own].min() for own in stale.values()), default=math.inf)

    def _hidden_drift(self, position: int) -> float:
        row = self.copy.description.rows[position]
        source = self._trained.parameters[self.matching.sources[position][0]]
        if self.matching.is_exact and row.dtype == source.dtype:
            return 0.0
        return hidden_by_rounding(row.dtype, row.shape)

    def _partial(self) -> Verdict | None:
        copy, updates = self.copy, self.updates
        rests = copy.changes - copy.changed_in
        is_resting = copy.used & (rests > OVERDUE * copy.longest_rest)
        if len(updates) < 2 or not is_resting.any():
            return None
        sources = self.matching.sources
        # A copy may hold one layer twice, for a target and for a reference.
        followed = {n for at, own in sources.items() if not rests[at] for n in own}
        resting = [at for at, own in sources.items() if is_resting[at] and followed.isdisjoint(own)]
        stale: dict[int, list[int]] = {}
        first = math.inf
        for change in sorted({int(copy.changed_in[at]) for at in resting}) if followed else ():
            group = [at for at in resting if copy.changed_in[at] == change]
            step, time = copy.changed_at[group[0]]
            behind, newer = self._behind(group, self._step(Moment(int(step), time)), updates[-2])
            missed = updates[bisect_left(updates, newer) :]
            if missed and self._has_lasted(missed[0]):
                stale, first = stale | behind, min(first, missed[0])
        if not stale:
            return None
        # A layer of the same name that never held the trained one's values may be the copy's own.
        models = {
            self._trained.parameters[own[0]].model.partition("#")[0] for own in stale.values()
        }
        description = copy.description
        is_certain = not self.matching.by_value.isdisjoint(stale) or description.model in models
        return Verdict(
            Fault.PARTIAL,
            self._first_use(int(first)),
            stale,
            is_certain or bool(description.engine),
        )

    def _all_behind(self, since: int) -> tuple[dict[int, list[int]], float]:
        return self._behind(range(len(self.copy.used)), since, self._now)

    def _unchanged(self) -> Verdict | None:
        copy, engine = self.copy, self.copy.description.engine
        had_missing_keys = "partial_load" in copy.hows
        if len(copy.futile) < 2 or (self._is_called_frozen and not had_missing_keys):
            return None
        stale, newer = self._all_behind(self._start)
        futile = [step for step in self._steps(copy.futile) if step >= newer]
        # A process of its own may poll for weights that are published only now and then.
        live = LIVE_STEPS_IF_POLLING if self._is_remote and not engine else LIVE_STEPS
        if len(futile) < 2 or not self._has_lasted(futile[0], live):
            return None
        if not (self.matching.began_equal or had_missing_keys or engine):
            return None
        return Verdict(Fault.UNCHANGED, self._first_use(futile[0]), stale)

    def _never(self, sibling: "Judge | None") -> Verdict | None:
        words = self.copy.words
        is_average = not AVERAGE_WORDS.isdisjoint(words)
        is_follower = self.copy.description.engine or not _FOLLOWER_WORDS.isdisjoint(words)
        is_left_out = sibling is not None and len(sibling.updates) > 1
        if self._is_called_frozen or not (is_left_out or is_average or is_follower):
            return None
        stale, newer = self._all_behind(self._start)
        if not stale:
            return None
        if sibling and is_left_out and self._has_lasted(due := max(sibling.updates[0], int(newer))):
            # One worker's code may also serve a frozen reference.
            callers = words_in(" ".join(one.function for one in self.copy.description.stack))
            is_acting = bool((words | callers) & (_ACTING_WORDS | _FOLLOWER_WORDS))
            is_certain = bool(is_average or is_follower or is_acting)
            return Verdict(Fault.LEFT_OUT, self._first_use(due), stale, is_certain)
        if self.matching.began_equal and self._has_lasted(int(newer), LIVE_STEPS_IF_UNSURE):
            return Verdict(Fault.NEVER, self._first_use(int(newer)), stale, is_average)
        return None

    def _stopped(self) -> Verdict | None:
        copy, updates = self.copy, self.updates
        last, gaps = updates[-1], [b - a for a, b in pairwise(updates)]
        longest = max(gaps or [max(1, last - self._start)])
        if copy.futile:  # any of the refreshes between two readings may have been one such
            read = self._steps(copy.changes_read)
            longest = max([longest, *(b - a for a, b in pairwise(read))])
        live = LIVE_STEPS if len(updates) > 2 else LIVE_STEPS_IF_UNSURE
        if self._now - last < OVERDUE * longest or not self._has_lasted(last + 1, live):
            return None
        is_regular = self._was_regular(gaps[-RECENT:])
        if self._is_called_frozen or not (is_regular or copy.futile or self._is_average(last)):
            return None
        stale, newer = self._all_behind(last)
        if not stale:
            return None
        period = round(median(gaps[-RECENT:] or [1]))
        step = self._first_use(max(last + period, int(newer)))
        is_certain = is_regular or self._is_average(last)
        return Verdict(Fault.STOPPED, step, stale, is_certain, last, period if is_regular else None)

    def _was_regular(self, gaps: list[int]) -> bool:
        """A best-so-far snapshot stops too, but is refreshed unevenly, or seldom used."""
        updates = self.copy.updates
        uses = [b.uses - a.uses for a, b in pairwise(updates)]
        since = self.copy.uses[-1].uses - updates[-1].uses
        if len(gaps) < 2 or 2 * updates[-1].uses < len(gaps) or since < OVERDUE:
            return False
        if self._is_remote:  # its pace is its own
            return (
                len(gaps) > 2 and max(gaps) <= 2 * median(gaps) + 1 and since >= OVERDUE * max(uses)
            )
        by_use = set(uses[-RECENT:])
        return len(set(gaps)) == 1 or by_use == {1}

    def _norms(self, step: int, mask: np.ndarray) -> tuple[list[int], np.ndarray]:
        """The positions in the mask that stand for one whole parameter, and those one's norms."""
        trained = self._trained.before(step).norms
        pairs = {
            at: own[0]
            for at, own in self.matching.sources.items()
            if mask[at] and len(own) == 1 and own[0] < len(trained) and at in self.matching.by_value
        }
        return list(pairs), trained[list(pairs.values())]

    def _is_average(self, step: int) -> bool:
        """Whether its last change took it a part of the way to the trained weights."""
        copy = self.copy
        if copy.hows - {"write"} or self.matching.is_exact:
            return False
        positions, goals = self._norms(step, copy.changed_in == copy.changes)
        before = copy.earlier_norms[positions]
        moved, gap = copy.norms[positions] - before, goals - before
        length, way = np.linalg.norm(moved), np.linalg.norm(gap)
        return bool(len(positions) > 1 and moved @ gap > 0.8 * length * way and length < 0.9 * way)

    def _rounded(self) -> Verdict | None:
        """An average in 16 bits that has moved less than any whose updates could be held."""
        copy = self.copy
        dtypes = (row.dtype for row in copy.description.rows)
        spacing = max(_SPACINGS.get(dtype, 0.0) for dtype in dtypes)
        if not spacing or copy.refreshes < MIN_ROUNDED_REFRESHES:
            return None
        last = self._step((copy.futile or copy.updates)[-1])
        positions, goals = self._norms(last, copy.changed_in > 0)
        first = copy.first_norms[positions]
        moved, gap = abs(copy.norms[positions] - first).sum(), abs(goals - first).sum()
        if gap <= spacing * first.sum() or moved >= gap * min(0.1, copy.refreshes * spacing / 2):
            return None
        stale, newer = self._all_behind(self._start)
        if (
            not stale
            or not self._has_lasted(int(newer))
            or (copy.futile and "write" not in copy.hows)
        ):
            return None
        return Verdict(Fault.ROUNDED, self._first_use(int(newer)), stale)
