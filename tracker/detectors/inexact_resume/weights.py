"""Compares the weights and buffers with which training resumes with those that were saved."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tracker.analysis.checkpoints import match_by_name, saved_names, suffixes
from tracker.analysis.steps import Table
from tracker.detectors.inexact_resume.difference import (
    HALF,
    Difference,
    as_float32,
    is_rounded,
    named,
)
from tracker.detectors.inexact_resume.optimizer_state import State
from tracker.runners.probe.events import LoadedEvent, ResumedEvent, SavedTensor


class LoadedWeights:
    """Which of the files that a rank has loaded its weights come from, and which did not arrive."""

    def __init__(
        self, loads: Sequence[LoadedEvent], resumed: ResumedEvent, table: Table, digests: list[int]
    ) -> None:
        self._table, self._digests = table, digests
        self._judged = judged = _in_training(table, resumed)
        self._restored: set[int] = set()
        self._missed: list[dict[int, int]] = []  # for each load, the saved digests by position
        sources = []
        for at, load in enumerate(loads):
            self._missed.append({})
            for match in match_by_name(load.tensors, table.parameters):
                positions = [position for position in match.positions if position in judged]
                if equal := {p for p in positions if digests[p] == match.digest}:
                    self._restored |= equal
                    # Vectors often start equal without being restored.
                    sources += [at] * any(map(self._is_matrix, equal))
                elif positions:
                    self._missed[at][positions[0]] = match.digest
        self._loads = loads
        # A checkpoint, rather than pretrained weights that were read before or after it.
        self._source = max(sources, key=lambda at: (bool(loads[at].optimizers), at), default=None)
        self.source = None if self._source is None else loads[self._source]

    def _is_matrix(self, position: int) -> bool:
        return len(self._table.parameters[position].shape) > 1

    def ignored(self) -> tuple[LoadedEvent, dict[str, str]] | None:
        """A file with these parameters' names, of which none has its value; and the reasons."""
        for load, missed in zip(self._loads, self._missed, strict=True):
            matrices = {p: digest for p, digest in missed.items() if self._is_matrix(p)}
            if matrices and self.source is None and not load.opened:
                return load, self._reasons(matrices, "weights")
        return None

    def lost(self) -> dict[str, str]:
        """By name, the reason for each parameter that has not the value in the checkpoint."""
        missed = {} if self._source is None else self._missed[self._source]
        own = {p: digest for p, digest in missed.items() if p not in self._restored}
        return self._renamed() | self._reasons(own, "weights changed") | self.from_half()

    def _reasons(self, missed: dict[int, int], otherwise: str) -> dict[str, str]:
        reasons = {}
        for position, saved in missed.items():
            row = self._table.parameters[position]
            now, then = (is_rounded(one, row.dtype) for one in (self._digests[position], saved))
            is_cast = now and not then and self._is_matrix(position)
            reasons[row.name] = "weights rounded" if is_cast else otherwise
        if "weights rounded" in reasons.values():  # a vector may be a constant, so matrices decide
            rows = ((self._table.parameters[p], self._digests[p]) for p in missed)
            reasons |= {r.name: "weights rounded" for r, now in rows if is_rounded(now, r.dtype)}
        return reasons

    def _unmatched(self) -> list[int]:
        """Trained parameters whose value is in none of the files."""
        saved = {int(one.digest, 16) for load in self._loads for one in load.tensors}
        rows = self._table.parameters
        trained = (p for p in sorted(self._judged) if rows[p].optimizer is not None)
        return [p for p in trained if rows[p].trainable and self._digests[p] not in saved]

    def _renamed(self) -> dict[str, str]:
        """Those for which the checkpoint has a tensor of their shape, under an unknown key."""
        if self.source is None:
            return {}
        rows, values = self._table.parameters, set(self._digests)
        names = {name for row in rows for name in saved_names(row)}
        strays = Counter(
            (tuple(one.shape), one.dtype)
            for one in self.source.tensors
            if int(one.digest, 16) not in values and names.isdisjoint(suffixes(one.key))
        )
        lost = [rows[p] for p in self._unmatched() if not rows[p].full_shape]
        lost = [row for row in lost if strays[row.shape, row.dtype]]
        # A vector alone may just have the shape of a buffer.
        has_matrix = any(len(row.shape) > 1 for row in lost)
        return {row.name: "weights changed" for row in lost if has_matrix}

    def from_half(self) -> dict[str, str]:
        """Float32 parameters, such as master weights, that were filled from a file's 16 bits."""
        saved = (one for load in self._loads for one in load.tensors if one.dtype in HALF)
        halves = {(name, tuple(one.shape)) for one in saved for name in suffixes(one.key)}
        rows = ((self._table.parameters[p], self._digests[p]) for p in self._unmatched())
        return {
            row.name: "weights rounded"
            for row, digest in rows
            if is_rounded(digest, row.dtype) and (row.name, row.shape) in halves
        }


def _in_training(table: Table, resumed: ResumedEvent) -> set[int]:
    """The optimizer's parameters, and for the first to update, the rest of its models."""
    own = [p for p in table.parameters if p.optimizer == resumed.optimizer]
    names = {p.name for p in own if p.master}
    models = {p.model for p in table.parameters if p.name in names and p.optimizer is None}
    models |= {p.model for p in own if p.module}
    return {
        position
        for position, p in enumerate(table.parameters)
        if p.optimizer == resumed.optimizer
        or (not resumed.later and (p.model in models or not models))
    }


def changed_since(
    now: State, then: State, tensors: Sequence[SavedTensor], is_foreign: bool
) -> dict[str, str]:
    """As `lost`, by the rank's own weights at the save: a file may have them gathered or cast."""
    names = {name for one in tensors for name in suffixes(one.key)}
    values = {as_float32(int(one.digest, 16), one.dtype) for one in tensors}
    reasons = {}
    for name, old in then.weights.items():
        new = now.weights.get(name, old)
        if new.digest == old.digest or (new.size, new.dtype) != (old.size, old.dtype):
            continue
        if is_rounded(new.digest, new.dtype) > is_rounded(old.digest, old.dtype):
            reasons[name] = "weights rounded"
        elif name in names and new.digest not in values:
            reasons[name] = "weights changed"
        elif new.digest in values:
            reasons[name] = "weights foreign" if is_foreign else "weights mixed"
    return reasons


def weight_differences(reasons: dict[str, str], is_certain: bool) -> Iterator[Difference]:
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    for reason, own in by_reason.items():
        words, names = named(own)
        how = {
            "weights rounded": "came back rounded to 16 bits",
            "weights foreign": "got the values that another rank saved",
            "weights mixed": "got other values than the optimizer's state was saved with",
        }.get(reason, "did not get the saved values")
        yield Difference(reason, f"{words} {how}", names, is_certain)


def lost_buffers(
    readings: Sequence[SavedTensor], in_file: Sequence[SavedTensor], then: Sequence[SavedTensor]
) -> Iterator[Difference]:
    """Those of which no reading is what the file has, or failing that, what the rank had."""
    own, saved, before = defaultdict(set), defaultdict(set), defaultdict(set)
    dtypes = {}
    for one in readings:
        own[one.key, tuple(one.shape), one.dtype].add(one.digest)
    for one in in_file:
        for name in suffixes(one.key):
            saved[name, tuple(one.shape), one.dtype].add(one.digest)
            dtypes[name] = one.dtype
    for one in then:
        before[one.key, tuple(one.shape), one.dtype].add(one.digest)
    uncast = (key for key in own if saved[key] or dtypes.get(key[0], key[2]) == key[2])
    expected = ((key, saved[key] | before[key]) for key in uncast)
    if lost := [key[0] for key, digests in expected if digests and digests.isdisjoint(own[key])]:
        words, names = named(lost)
        noun = "buffers" if len(names) > 1 else "buffer"
        yield Difference("buffers", f"the {noun} {words} did not get the saved values", names)
