"""Groups a run's shards into whole parameters: by pipeline stage, and fused as q, k and v are."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from tracker.analysis.steps import Parameter
from tracker.compare.layouts import Layout, divisors, groupings, layouts
from tracker.compare.shards import GRADIENTS, START, Shard
from tracker.compare.sketch import SUM, Floats, Sketch, joined

Stages = dict[int, int]  # of each rank
Block = tuple[int, str, int | None]
FSDP_FLAT = "_flat_param"
NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True, eq=False)
class FullParam:
    """The shards and replicas of one parameter."""

    shards: tuple[Shard, ...]
    stage: int = 0
    parts: tuple["FullParam", ...] = ()  # where it stands for several that the other run has fused
    # Of an expert whose name other ranks give to other experts: which of those sets of ranks holds
    # it, and its name in the whole model, if that follows.
    expert_rank: int | None = None
    global_name: str | None = None

    @property
    def row(self) -> Parameter:
        return self.shards[0].row

    @property
    def name(self) -> str:
        return self.global_name or self.row.name

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts) or (self.name,)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def block(self) -> Block:
        """Within a block, names are distinct and follow the model's order."""
        return self.stage, self.row.model, None if self.global_name else self.expert_rank

    @property
    def dtypes(self) -> set[str]:
        """Master weights may be the model's as they were rounded, or as they were before that."""
        return {self.row.dtype, self.row.master_dtype or self.row.dtype}

    @property
    def ranks(self) -> set[int]:
        return {rank for shard in self.shards for rank in shard.ranks}

    @property
    def updating_ranks(self) -> set[int]:
        return {rank for shard in self.shards for rank in shard.ranks if rank not in shard.idle}

    @cached_property
    def layouts(self) -> list[Layout]:
        return list(layouts(self.shards))

    @cached_property
    def norms(self) -> Floats:
        """Those that its initial weights have under some layout."""
        return np.array([replicas[0] for replicas in self._replica_norms])

    @cached_property
    def agreed_norms(self) -> list[float]:
        """Those that all replicas have."""
        return [norms[0] for norms in self._replica_norms if np.ptp(norms) <= 1e-6 * norms[0]]

    @cached_property
    def _replica_norms(self) -> list[Floats]:
        squares = np.array([shard.sketch.squares[START] for shard in self.shards])
        return [np.sqrt(squares[np.array(groups)].sum(1)) for groups in groupings(len(squares))]

    @cached_property
    def is_constant(self) -> bool:
        """Whether it starts as all ones, or the like, which says nothing of what it is."""
        starts = [shard.sketch[START] for shard in self.shards]
        total, size = sum(s.values[SUM] for s in starts), sum(s.size for s in starts)
        return bool(abs(total) ** 2 >= (1 - 1e-5) * sum(s.squares for s in starts) * size)

    @cached_property
    def has_grad(self) -> bool:
        return any(shard.sketch.values[GRADIENTS].any() for shard in self.shards)


def parameters_of(shards: Sequence[Shard], stages: Stages) -> list[FullParam]:
    found: dict[tuple[int, str, str], list[Shard]] = {}
    for shard in shards:
        # The probe can read no values of some tensors, such as quantised ones.
        if shard.sketch.seen[START]:
            key = (stages[shard.ranks[0]], shard.row.model, shard.row.name)
            found.setdefault(key, []).append(shard)
    params = [FullParam(tuple(own), stage) for (stage, _, _), own in found.items()]
    filled = (param for param in params if any(shard.sketch.size for shard in param.shards))
    return sorted(filled, key=lambda param: param.stage)


def last_stage(params: Sequence[FullParam]) -> set[int]:
    """The ranks of the last one's stage. It may itself be an expert, which only some have."""
    return {rank for param in params if param.stage == params[-1].stage for rank in param.ranks}


def stage_assignments(shards: Sequence[Shard]) -> Iterator[Stages]:
    """The ways in which the ranks may form pipeline stages, starting with a single stage."""
    names: dict[int, set[str]] = {}
    for shard in shards:
        for rank in shard.ranks:
            names.setdefault(rank, set()).add(shard.row.name)
    ranks = sorted(names)
    alike: dict[frozenset[str], list[int]] = {}
    for rank in ranks:
        alike.setdefault(frozenset(names[rank]), []).append(rank)
    regular = [[[ranks[i] for i in group] for group in groups] for groups in groupings(len(ranks))]
    options = [[ranks], list(alike.values()), *reversed(regular)]
    declared = {shard.row.ddp for shard in shards}
    declared |= {axis.ranks for shard in shards for axis in shard.row.mesh}
    tried = []
    for groups in options:
        stages = {rank: stage for stage, group in enumerate(groups) for rank in group}
        spans = ({stages[rank] for rank in group if rank in stages} for group in declared)
        if stages not in tried and all(len(span) <= 1 for span in spans):
            tried.append(stages)
            yield stages


def fused_candidates(whole: FullParam, unmatched: Sequence[FullParam]) -> Iterator[FullParam]:
    """Runs of neighbours in `unmatched` that have the right size to be `whole`, each joined."""
    if whole.leaf == FSDP_FLAT:
        inside = [param for param in unmatched if f".{param.name}".startswith(f".{whole.module}.")]
        if parts := (inside if whole.module else unmatched):
            yield from _fused(parts)
        return
    sizes = {layout.size for layout in whole.layouts}
    for leaf in dict.fromkeys(param.leaf for param in unmatched):
        alike = [param for param in unmatched if param.leaf == leaf]
        yield from _adjacent(alike, sizes)
    if len(whole.row.shape) > 1:
        for family in _families(unmatched):
            yield from _adjacent(family, sizes, may_transpose=len(whole.row.shape) > 2)
    # A flat buffer is padded until it divides among the ranks.
    yield from _adjacent(
        unmatched, {size - pad for size in sizes for pad in range(len(whole.shards))}
    )


def _families(params: Sequence[FullParam]) -> Iterator[list[FullParam]]:
    """Those whose names differ in one number at most, as those of experts do."""
    found: dict[tuple[int, str, str], list[FullParam]] = {}
    for param in params:
        name = param.name
        around = [(name[: n.start()], name[n.end() :]) for n in NUMBER.finditer(name)]
        for key in (*around, (name, "")):
            found.setdefault((param.stage, *key), []).append(param)
    return (family for family in found.values() if len(family) > 1)


def _adjacent(
    params: Sequence[FullParam], sizes: set[int], may_transpose: bool = False
) -> Iterator[FullParam]:
    for start, first in enumerate(params):
        counts = divisors(len(first.shards))
        totals = accumulate(p.shards[0].sketch.size for p in params[start:])
        for end, total in enumerate(totals, start + 1):
            if total > max(sizes, default=0):
                break
            if end > start + 1 and any(total * n in sizes for n in counts):
                yield from _fused(params[start:end])
                if may_transpose:
                    yield from _fused(params[start:end], Sketch.transposed)


def _fused(
    parts: Sequence[FullParam], turn: Callable[[Sketch], Sketch] = lambda sketch: sketch
) -> Iterator[FullParam]:
    if len({len(part.shards) for part in parts}) == 1:
        shards = [
            Shard(own[0].row, own[0].ranks, _stacked([turn(shard.sketch) for shard in own]))
            for own in zip(*(part.shards for part in parts), strict=True)
        ]
        yield replace(parts[0], shards=tuple(shards), parts=tuple(parts))


def _stacked(sketches: list[Sketch]) -> Sketch:
    """Matrices of one width go one below another; anything else end to end."""
    if len({s.shape[1] for s in sketches}) == 1 and all(s.shape[0] > 1 for s in sketches):
        *tops, height = accumulate((sketch.shape[0] for sketch in sketches), initial=0)
        whole = (height, sketches[0].shape[1])
        return joined([s.placed(whole, top, 0) for s, top in zip(sketches, tops, strict=True)])
    *starts, size = accumulate((sketch.size for sketch in sketches), initial=0)
    flat = zip(sketches, starts, strict=True)
    return joined([sketch.flattened().placed((1, size), 0, start) for sketch, start in flat])
