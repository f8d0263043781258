"""Finds parameters that one run holds apart and the other as one, such as q, k and v."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from tracker.compare.pieces import Piece
from tracker.compare.sketch import Sketch, joined
from tracker.compare.units import Unit

FSDP_FLAT = "_flat_param"


def fusions(whole: Unit, loose: Sequence[Unit]) -> Iterator[Unit]:
    """Runs of neighbours among `loose` that have the right size to be `whole`, each as one unit."""
    if whole.leaf == FSDP_FLAT:
        inside = [unit for unit in loose if f".{unit.name}".startswith(f".{whole.module}.")]
        if parts := (inside if whole.module else loose):
            yield from _fused(parts)
        return
    sizes = {layout.shape[0] * layout.shape[1] for layout in whole.layouts}
    for leaf in dict.fromkeys(unit.leaf for unit in loose):
        alike = [unit for unit in loose if unit.leaf == leaf]
        yield from _runs(alike, sizes)
    # A flat buffer is padded until it divides among the ranks.
    yield from _runs(loose, {size - pad for size in sizes for pad in range(len(whole.pieces))})


def _runs(units: Sequence[Unit], sizes: set[int]) -> Iterator[Unit]:
    for start, first in enumerate(units):
        count, totals = (
            len(first.pieces),
            accumulate(u.pieces[0].sketch.size for u in units[start:]),
        )
        for end, total in enumerate(totals, start + 1):
            if total > max(sizes, default=0):
                break
            shards = (n for n in range(1, count + 1) if count % n == 0)
            if end > start + 1 and any(total * n in sizes for n in shards):
                yield from _fused(units[start:end])


def _fused(parts: Sequence[Unit]) -> Iterator[Unit]:
    if len({len(part.pieces) for part in parts}) == 1:
        pieces = [
            Piece(own[0].parameter, own[0].ranks, _stacked([piece.sketch for piece in own]))
            for own in zip(*(part.pieces for part in parts), strict=True)
        ]
        yield Unit(tuple(pieces), parts[0].stage, tuple(parts))


def _stacked(sketches: list[Sketch]) -> Sketch:
    """Matrices of one width go one below another; anything else end to end."""
    if len({s.shape[1] for s in sketches}) == 1 and all(s.shape[0] > 1 for s in sketches):
        *tops, height = accumulate((sketch.shape[0] for sketch in sketches), initial=0)
        whole = (height, sketches[0].shape[1])
        return joined([s.placed(whole, top, 0) for s, top in zip(sketches, tops, strict=True)])
    *starts, size = accumulate((sketch.size for sketch in sketches), initial=0)
    flat = zip(sketches, starts, strict=True)
    return joined([sketch.flattened().placed((1, size), 0, start) for sketch, start in flat])
