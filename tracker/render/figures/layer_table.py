"""The layers at one step: their values, and which of them changed first."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.render.figures.layer_map import TITLES, against_past, margin_of, times_past
from tracker.render.figures.layers import Layer
from tracker.render.figures.markup import join, table, tag
from tracker.store.layer_norms import Cells
from tracker.store.layer_reader import Measure

LEAD_STEPS = 20  # how long before a spike its beginning is looked for
# The factor against its past at which a value stands out.
_RISES = {Measure.GRADIENT: 3.0, Measure.WEIGHT: 1.5}
_SHOWN = (Measure.GRADIENT, Measure.RATIO, Measure.WEIGHT)

Link = Callable[[Layer], str]


def onsets(layers: Sequence[Layer], found: Mapping[Measure, Cells], link: Link) -> Markup:
    """`found` has a column for each step, up to the one that is asked about."""
    return join(tag("p", line) for one in _RISES for line in _onset(layers, found[one], one, link))


def _onset(layers: Sequence[Layer], cells: Cells, measure: Measure, link: Link) -> Iterator[Markup]:
    """Of the layers that stand out at the last step: the one that has for longest, and most."""
    factors = np.where(cells.broken_step >= 0, np.inf, against_past(cells.high))[:, -LEAD_STEPS:]
    lengths = np.cumprod(factors[:, ::-1] >= _RISES[measure], axis=1).sum(1)
    if not (longest := lengths.max()):
        return
    rows = np.flatnonzero(lengths == longest)
    # A NaN flows back from where it arose, through every layer before that one.
    row = rows[::-1][factors[rows, -longest][::-1].argmax()]
    factor, others = factors[row, -longest], int(np.count_nonzero(lengths)) - 1
    change = "was NaN or infinite" if np.isinf(factor) else f"was {times_past(factor)}"
    how = "last in the model" if np.isinf(factor) else "largest"
    yield join(
        f"The {TITLES[measure].lower()} of ",
        tag("a", tag("code", layers[row].label), href=link(layers[row])),
        f" {change} at step {cells.starts[-longest]:,}.",
        others > 0 and f" {phrases.count(others, 'other layer')} rose too; this one is the ",
        others > 0 and f"{how if len(rows) > 1 else 'earliest'}.",
    )


def values_table(layers: Sequence[Layer], found: Mapping[Measure, Cells], link: Link) -> Markup:
    """A value that was last measured at an earlier step says which."""
    titles = [TITLES[one] + margin_of(found[one]) for one in _SHOWN]
    rows = (
        (
            tag("a", layer.label, href=link(layer)),
            *(_value(found[one], row, layer.is_frozen) for one in _SHOWN),
        )
        for row, layer in enumerate(layers)
    )
    return table(("Layer", *titles), rows)


def _value(cells: Cells, row: int, is_frozen: bool) -> Markup:
    if not len(measured := np.flatnonzero(cells.is_measured[row])):
        return tag("span.muted", "frozen" if is_frozen else "not measured")
    value, step = cells.high[row, measured[-1]], cells.starts[measured[-1]]
    text = f"{'≈ ' if cells.error and value else ''}{value:.3g}"
    return join(
        "NaN or infinite" if cells.broken_step[row, measured[-1]] >= 0 else text,
        bool(step != cells.starts[-1]) and tag("span.muted", f" at {step:,}"),
    )
