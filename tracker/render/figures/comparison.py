"""Two runs against each other: the verdict, their losses, and each parameter's distance."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.compare.result import Comparison, Distance, Quantity, Verdict, difference_text, percent
from tracker.render.comparison import PAIRED_BY, layout_text
from tracker.render.figures import panels, style
from tracker.render.figures.markup import folded, join, muted, prose, table, tag, value_text

MAX_ROWS = 40
_MAX_LISTED = 300
_REST = f"These are the first {_MAX_LISTED}; `tracker compare --json` gives them all."
_DECADES = 3  # the map's colours reach this far below and above the tolerance
_TONES = {Verdict.MATCH: "good", Verdict.DIVERGED: "error", Verdict.INCONCLUSIVE: "warning"}
_SCALE = [
    [0, style.faded(style.BLUE, 0.15)],
    [0.5, style.faded(style.BLUE, 0.75)],
    [0.5, "#f0b04a"],
    [1, "#c8480a"],
]


def verdict_panel(comparison: Comparison) -> Markup:
    """The verdict with its first finding, and a card for each further one."""
    card = f"div.card.finding.{_TONES[comparison.verdict]}"
    advice = panels.labelled("Advice", prose(comparison.advice))
    summary = join(tag("p.summary", prose(comparison.summary)), advice)
    first, *others = list(map(panels.finding_body, comparison.findings)) or [summary]
    title = tag("div.title", phrases.sentence(comparison.verdict), data_fact="Verdict")
    notes = list(map(muted, comparison.notes))
    return join(tag(card, title, first), [tag(card, other) for other in others], notes)


def tables_panel(comparison: Comparison) -> Markup:
    differences = [
        (d.section, d.key, value_text(d.reference), value_text(d.candidate))
        for d in comparison.differences
    ]
    unmatched = [(u.run, u.parameter, value_text(u.shape)) for u in comparison.unmatched]
    matched = [
        (m.reference, m.candidate, PAIRED_BY[m.by], layout_text(m.layout))
        for m in comparison.matches
    ]
    differing = "Differences in config, code and versions"
    pairs = ("Reference", "Candidate", "Paired by", "The candidate holds it")
    return join(
        _table(differing, ("Section", "Key", "Reference", "Candidate"), differences),
        _table("Parameters that only one run has", ("Run", "Parameter", "Shape"), unmatched),
        _table("Parameters that were compared", pairs, matched),
    )


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Markup | None:
    rest = len(rows) > _MAX_LISTED and muted(_REST)
    shown = table(header, rows[:_MAX_LISTED], ".wrap")
    return folded(f"{title} ({len(rows):,})", shown, rest) if rows else None


def losses_figure(
    comparison: Comparison, colours: Sequence[str] = (style.BLUE, style.ORANGE)
) -> go.Figure:
    """`colours` are the reference's and the candidate's."""
    figure = style.zoomed(None, hovermode="x")
    runs = (
        ("reference", comparison.reference, {"color": colours[0], "width": 3}),
        ("candidate", comparison.candidate, {"color": colours[1], "width": 2, "dash": "dash"}),
    )
    for role, run, line in runs:
        figure.add_scatter(
            x=[step for step, _ in run.losses],
            y=[loss for _, loss in run.losses],
            name=f"{style.plain(run.name)} ({role})",
            mode="lines" if len(run.losses) > 3 else "lines+markers",
            line=line,
        )
    for finding in comparison.findings:
        if finding.step is not None:
            style.vertical_line(figure, finding.step, "first divergence", style.RED)
    return figure


def first_divergence(comparison: Comparison) -> Distance | None:
    """The cell that the finding names first, if it is about a parameter at all."""
    for finding in comparison.findings:
        cells = [d for d in comparison.distances if d.step == finding.step and d.exceeds]
        for name in finding.parameters:
            if own := [cell for cell in cells if cell.parameter == name]:
                return min(own, key=lambda cell: list(Quantity).index(cell.quantity))
    return None


def cells_of(comparison: Comparison, quantity: Quantity) -> list[Distance]:
    """The initial weights come first in every view."""
    return [d for d in comparison.distances if d.quantity in (Quantity.WEIGHTS, quantity)]


def farthest_first(cells: Sequence[Distance]) -> list[str]:
    """Parameters by the step at which they pass their tolerance, then by how near they come."""
    ordered = sorted(cells, key=lambda d: (d.step if d.exceeds else math.inf, -_decades(d)))
    return list(dict.fromkeys(cell.parameter for cell in ordered))


def _decades(cell: Distance) -> float:
    """Above zero exactly where the distance exceeds the tolerance."""
    if cell.tolerance is None or not cell.distance > 0:
        return -_DECADES
    ratio = cell.distance / cell.tolerance if cell.tolerance else math.inf
    decades = min(max(math.log10(ratio), -_DECADES), _DECADES)
    return max(decades, 0.05) if cell.exceeds else min(decades, -0.05)


def _hover_text(cell: Distance) -> str:
    where = f"{style.plain(cell.parameter, 120)}, step {cell.step:,}"
    return f"{where}<br>The {cell.quantity} {difference_text(cell.distance, cell.tolerance)}."


def distance_map(comparison: Comparison, quantity: Quantity) -> go.Figure:
    """A row per parameter, in the model's order. Of a large model, those that are farthest."""
    cells, first = cells_of(comparison, quantity), first_divergence(comparison)
    kept = {*farthest_first(cells)[:MAX_ROWS], *([first.parameter] if first else [])}
    in_order = [m.reference for m in comparison.matches] + [cell.parameter for cell in cells]
    names = [name for name in dict.fromkeys(in_order) if name in kept]
    steps = sorted({cell.step for cell in cells})
    at = {(cell.parameter, cell.step): cell for cell in cells}
    grid = [[at.get((name, step)) for step in steps] for name in names]
    figure = style.blank(
        height=max(220, 90 + 18 * len(names)),
        x_title="step (0: the initial weights)",
        margin_r=184,
        yaxis_autorange="reversed",
        legend={"itemclick": False, "itemdoubleclick": False},
    )
    figure.update_xaxes(**style.ticks([f"{step:,}" for step in steps]), showgrid=False)
    labels = [style.plain(name, 48) for name in names]
    figure.update_yaxes(**style.ticks(labels), showgrid=False)
    figure.update_layout(margin={"l": style.room_for(labels), "b": 46})
    shared = {
        "text": [[cell and _hover_text(cell) for cell in row] for row in grid],
        "hovertemplate": "%{text}<extra></extra>",
        "hoverongaps": False,
        "xgap": 2,
        "ygap": 2,
    }
    reach = 10**_DECADES
    figure.add_heatmap(
        z=[[_decades(c) if c and c.tolerance is not None else None for c in row] for row in grid],
        zmin=-_DECADES,
        zmax=_DECADES,
        colorscale=_SCALE,
        colorbar={
            "tickvals": [-_DECADES, 0, _DECADES],
            "ticktext": [f"1/{reach:,} of that", "what rounding explains", f"{reach:,} times that"],
            "thickness": 12,
            "lenmode": "pixels",
            "len": 150,
            "y": 1,
            "yanchor": "top",
            "outlinewidth": 0,
        },
        **shared,
    )
    if any(cell.tolerance is None for cell in cells):
        grey = style.faded(style.GREY, 0.3)
        z = [[0 if c and c.tolerance is None else None for c in row] for row in grid]
        figure.add_heatmap(z=z, colorscale=[grey, grey], showscale=False, **shared)
        style.legend_entry(figure, "not checked", grey)
    if first in cells and first:
        place = {"x": [steps.index(first.step)], "y": [names.index(first.parameter)]}
        figure.add_scatter(name="first divergence", hoverinfo="skip", **style.ONSET, **place)
    return figure


def _percent_ticks(cells: Sequence[Distance]) -> dict[str, list[float] | list[str]]:
    """Plotly's own percent format has fixed decimals, which a logarithmic axis outruns."""
    sizes = (size for cell in cells for size in (cell.distance, cell.tolerance))
    powers = [math.log10(size) for size in sizes if size and math.isfinite(size)] or [0]
    decades = range(math.floor(min(powers)), math.ceil(max(powers)) + 1)
    ticks = [
        n * 10.0**power for power in decades for n in ((1,) if len(decades) > 3 else (1, 2, 5))
    ]
    return {"tickvals": ticks, "ticktext": list(map(percent, ticks))}


def distance_figure(cells: Sequence[Distance]) -> go.Figure:
    """One parameter's distance, and its tolerance."""
    cells = sorted(cells, key=lambda cell: cell.step)
    steps = [f"{cell.step:,}" for cell in cells]
    figure = style.blank(x_title="step", xaxis_type="category", yaxis_type="log")
    figure.update_yaxes(title_text="share of the reference's norm", **_percent_ticks(cells))
    limit = {"color": style.GREY, "dash": "dash"}
    tolerances = [cell.tolerance for cell in cells]
    figure.add_scatter(
        x=steps,
        y=tolerances,
        name="what rounding explains",
        mode="lines+markers",
        line=limit,
        marker_size=3,
    )
    return figure.add_scatter(
        x=steps,
        y=[cell.distance for cell in cells],
        text=[_hover_text(cell) for cell in cells],
        hovertemplate="%{text}<extra></extra>",
        name="difference",
        mode="lines+markers",
        line_color=style.BLUE,
        marker_color=[style.RED if cell.exceeds else style.BLUE for cell in cells],
    )
