"""Finds the layouts under which two runs' shards of a parameter are the same tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import chain

import numpy as np

from tracker.compare.layouts import Layout, Replica, Split
from tracker.compare.parameters import FullParam
from tracker.compare.recording import weight_tolerance
from tracker.compare.shards import GRADIENTS, START
from tracker.compare.sketch import Sketch, ratio, relative_distance

ALIKE = 0.15  # gradients this near in direction are those of one parameter
MAX_PADDING = 2  # times the true size


class Transform(Enum):
    """How the candidate's whole relates to the reference's."""

    SAME = ""
    RESHAPED = "reshaped"
    TRANSPOSED = "transposed"
    PADDED = "padded"
    # As in a fused qkv whose shards each hold a third of q, of k and of v.
    ROWS_MIXED = "with its rows in another order"
    COLUMNS_MIXED = "with its columns in another order"
    MIXED = "with its values in another order"


class Order(Enum):
    """What other parameters show of the order of values in one that starts as a constant."""

    SAME = auto()
    MAYBE_MIXED = auto()
    MIXED = auto()


_MIXED = {
    Transform.ROWS_MIXED: (None, 0),
    Transform.COLUMNS_MIXED: (0, None),
    Transform.MIXED: (None, None),
}


@dataclass(frozen=True)
class Alignment:
    reference: Layout
    candidate: Layout
    transform: Transform
    tolerance: float  # of the initial weights
    # Padding that is not zero hides the weights, though not the gradients.
    hides_weights: bool = False

    @cached_property
    def pairs(self) -> list[tuple[Sketch, Replica]]:
        """Each replica in the candidate, beside the one in the reference that it should equal."""
        ours, theirs = self.reference.replicas, self.candidate.replicas
        if len(ours) != len(theirs):
            ours = [max(ours, key=lambda replica: replica.sketch.seen.sum())] * len(theirs)
        pairs = []
        for own, replica in zip(ours, theirs, strict=True):
            a, b = self._transformed(own.sketch, replica.sketch)
            pairs.append((a, Replica(replica.ranks, b)))
        return pairs

    def _transformed(self, a: Sketch, b: Sketch) -> tuple[Sketch, Sketch]:
        if self.transform is Transform.RESHAPED:
            a, b = a.flattened(), b.flattened()
        elif self.transform is Transform.TRANSPOSED:
            b = b.transposed()
        elif self.transform in _MIXED:
            b = b.placed(b.shape, *_MIXED[self.transform])
        if a.shape != b.shape:
            a, b = (a, b) if 1 not in (a.shape[0], b.shape[0]) else (a.flattened(), b.flattened())
            whole = max(a.shape, b.shape)
            a, b = a.placed(whole, 0, 0), b.placed(whole, 0, 0)
        return a.restricted_to(b.valid), b.restricted_to(a.valid)

    @cached_property
    def start_distances(self) -> list[float]:
        found = (float(relative_distance(a[START], b.sketch[START])) for a, b in self.pairs)
        return [distance if np.isfinite(distance) else np.inf for distance in found]

    @cached_property
    def starts_equal(self) -> bool:
        a, b = self._transformed(self.reference.first[START], self.candidate.first[START])
        may_match = relative_distance(a, b) <= self.tolerance  # spares joining the other replicas
        return bool(may_match) and max(self.start_distances) <= self.tolerance

    @cached_property
    def grad_error(self) -> float:
        """How far the first gradients are from pointing the same way; 0 without any."""
        worst = 0.0
        for reference, replica in self.pairs:
            a, b = reference[GRADIENTS], replica.sketch[GRADIENTS]
            size = a.norm() * b.norm()
            for at in np.flatnonzero(a.seen & b.seen & np.isfinite(size) & (size > 0))[:1]:
                turned = a[at].times(abs(ratio(a[at], b[at])))
                worst = max(worst, float(relative_distance(turned, b[at])))
        return worst

    @property
    def is_mixed(self) -> bool:
        return self.transform in _MIXED

    def __str__(self) -> str:
        order = "with the shards out of rank order" if self.candidate.order else ""
        return ", ".join(filter(None, [str(self.candidate), order, self.transform.value]))


def may_be_equal(reference: FullParam, candidate: FullParam) -> bool:
    """A quick test, by the norms of the initial weights."""
    gaps = np.abs(reference.norms[:, None] - candidate.norms)
    tolerance = weight_tolerance(*reference.dtypes, *candidate.dtypes)
    return bool((gaps <= 2 * tolerance * candidate.norms).any())


def align(
    reference: FullParam, candidate: FullParam, order: Order = Order.SAME, rearranged: bool = True
) -> Alignment | None:
    """The likeliest alignment, even if the values differ; None if no shapes agree.

    Constant weights fit any layout, so there the gradients choose, with what the other parameters
    show of the `order`. Without `rearranged`, no other order is tried.
    """
    tolerance = weight_tolerance(*reference.dtypes, *candidate.dtypes)
    options: list[Alignment] = []
    # Many ranks can be laid out in hundreds of ways, which have few shapes between them.
    fits: dict[object, list[tuple[Layout, Transform]]] = {}
    for theirs in candidate.layouts:
        if (key := (theirs.shape, _may_be_padded(theirs))) not in fits:
            fits[key] = [
                (ours, how) for ours in reference.layouts for how in _transforms(ours, theirs)
            ]
        options += (Alignment(ours, theirs, how, tolerance) for ours, how in fits[key])
    plain = [option for option in options if option.transform is Transform.SAME]
    others = [option for option in options if option.transform is not Transform.SAME]
    unusual = chain(others, _rearranged(plain) if rearranged else ())
    if reference.is_constant and candidate.is_constant:
        if found := _by_gradients(plain, unusual, order):
            return found
    elif may_be_equal(reference, candidate):
        for option in chain(plain, unusual):
            if option.starts_equal:
                return option
    for option in others if reference.has_grad else ():
        if option.transform is Transform.PADDED and 0 < option.grad_error < ALIKE:
            return replace(option, hides_weights=True)
    exact = plain or list(filter(_is_flattened, others))
    return min(exact, key=lambda option: np.median(option.start_distances), default=None)


def _by_gradients(
    plain: list[Alignment], unusual: Iterator[Alignment], order: Order
) -> Alignment | None:
    best = None
    for option in plain:
        if option.starts_equal and (best is None or option.grad_error < best.grad_error / 2):
            best = option
            if best.grad_error < ALIKE / 10:
                return best
    rearranged = [option for option in unusual if option.starts_equal]
    if order is Order.SAME:
        # In another order only a sum and a norm are left to compare, and those agree by chance.
        rearranged = [option for option in rearranged if not option.is_mixed]
    if order is Order.MIXED and (likely := [option for option in rearranged if option.is_mixed]):
        return min(likely, key=lambda option: option.grad_error)
    if best is not None and best.grad_error < ALIKE:
        return best
    for option in rearranged:
        if option.grad_error < ALIKE / 5 or (best is None and not option.is_mixed):
            return option
    return best


def _is_flattened(option: Alignment) -> bool:
    rows = option.reference.shape[0], option.candidate.shape[0]
    return option.transform is Transform.RESHAPED and 1 in rows


def _transforms(reference: Layout, candidate: Layout) -> Iterator[Transform]:
    (rows, columns), (height, width) = reference.shape, candidate.shape
    if (rows, columns) == (height, width):
        yield Transform.SAME
    elif reference.size == candidate.size:
        yield Transform.RESHAPED
    if (rows, columns) == (width, height) and 1 not in (rows, columns):
        yield Transform.TRANSPOSED
    small, large = sorted((reference, candidate), key=lambda side: side.size)
    if _may_be_padded(large):
        same_side = rows == height or columns == width or large.shape[0] == 1
        if same_side and small.size < large.size < MAX_PADDING * small.size:
            yield Transform.PADDED


def _may_be_padded(layout: Layout) -> bool:
    return layout.split is not Split.NONE or layout.groups[0][0].row.flat


def _rearranged(plain: list[Alignment]) -> Iterator[Alignment]:
    for option in plain:
        for layout in option.candidate.permuted():
            yield replace(option, candidate=layout)
    for transform in _MIXED:
        yield from (replace(option, transform=transform) for option in plain)
