"""Groups of runs as a mean and a spread. Each run counts once, whatever its ranks and steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.render.figures import curves, style
from tracker.render.figures.curves import VALUE, Columns
from tracker.render.figures.unchecked import Trace
from tracker.store.series import Window

_MAX_NAME = 140  # groups may differ in any one of their settings
SPREADS = {"std": "Standard deviation", "stderr": "Standard error", "range": "Min to max"}


@dataclass(frozen=True)
class GroupLine:
    name: str
    colour: str
    runs: int  # those that have this chart's values
    values: int  # those that they logged
    rows: Columns  # see `over_runs`


def over_runs(means: Columns, window: Window | None) -> Columns:
    """From the rows of `run_means`, one for each bucket, with the number of `runs` in it.

    A run that logs at other steps is read off its line between two of its own points. It does not
    count before its first point, after its last, or where it is not finite.
    """
    _, cell = np.unique(means["bucket"], return_inverse=True)
    size = cell.max() + 1

    def least(values: np.ndarray) -> np.ndarray:
        found = np.full(size, np.nan)
        np.fmin.at(found, cell, values)
        return found

    x = least(means["x"]) / 2 - least(-means["x"]) / 2
    runs, mean, squares = np.zeros(size), np.zeros(size), np.zeros(size)
    low, high = np.full(size, np.nan), np.full(size, np.nan)
    for own in np.split(np.arange(len(cell)), 1 + np.flatnonzero(np.diff(means["series"]))):
        at = np.arange(cell[own[0]], cell[own[-1]] + 1)
        values = np.interp(x[at], means["x"][own], means["mean"][own])
        # Its own value holds even beside a NaN, and a NaN is not bridged.
        logged = cell[own] - at[0]
        is_plain = np.isfinite(values[logged]) & np.isfinite(means["mean"][own])
        values[logged] = np.where(is_plain, values[logged], means["mean"][own])
        at, values = at[np.isfinite(values)], values[np.isfinite(values)]
        runs[at] += 1
        change = values - mean[at]  # Welford's method
        mean[at] += change / runs[at]
        squares[at] += change * (values - mean[at])
        low[at], high[at] = np.fmin(low[at], values), np.fmax(high[at], values)
    rows = {
        "x": x,
        "first_x": least(means["first_x"]),
        "last_x": -least(-means["last_x"]),
        "broken_x": least(means["broken_x"]),
        "runs": runs,
        "mean": np.where(runs > 0, mean, np.nan),
        "std": np.sqrt(squares / np.where(runs > 1, runs - 1, np.nan)),
        "low": low,
        "high": high,
    }
    if window is None:
        return rows
    # Farther out than the nearest point, only some of the runs have been read.
    first, last = np.searchsorted(x, window[0], "right") - 1, np.searchsorted(x, window[1])
    return {name: column[max(first, 0) : last + 1] for name, column in rows.items()}


def group_figure(
    lines: Sequence[GroupLine],
    x_title: str,
    window: Window | None,
    smoothing: float,
    log: bool,
    spread: str,
) -> go.Figure:
    drawn = []
    styles = style.line_styles(line.colour for line in lines)
    for index, (line, (colour, dash)) in enumerate(zip(lines, styles, strict=True)):
        traces = _mean(line, colour, dash, smoothing, spread)
        traces += _band(line.rows, colour, smoothing, log, spread)
        name = f"{line.name} ({phrases.count(line.runs, 'run')})"
        drawn += curves.named(traces + curves.crosses(line.rows, colour), name, index, _MAX_NAME)
    return curves.figure_of(drawn, [line.rows for line in lines], x_title, window, log)


def _error(rows: Columns, spread: str) -> np.ndarray:
    return rows["std"] / np.sqrt(np.maximum(rows["runs"], 1)) if spread == "stderr" else rows["std"]


def _mean(line: GroupLine, colour: str, dash: str, smoothing: float, spread: str) -> list[Trace]:
    """Thin where some of the runs are missing, since a mean over the rest may jump."""
    rows = line.rows
    if spread == "range":
        ends = zip(rows["low"].tolist(), rows["high"].tolist(), strict=True)
        widths = [f"({low:.6g} to {high:.6g})" for low, high in ends]
    else:
        widths = [f"± {error:.3g}" for error in _error(rows, spread).tolist()]
    total = phrases.count(line.runs, "run")
    text = [
        f"{width if runs > 1 else ''} {span}, {runs:.0f} of {total}".strip()
        for width, span, runs in zip(widths, curves.spans(rows), rows["runs"].tolist(), strict=True)
    ]
    mean, is_whole = curves.smoothed(rows["mean"], smoothing), rows["runs"] == line.runs
    stroke = {"color": colour, "width": 2.2, "dash": dash}
    shared = {"x": rows["x"], "mode": curves.line_mode(mean)}
    hover = {
        "text": text,
        "hovertemplate": f"{'smoothed' if smoothing else 'mean'} {VALUE} %{{text}}",
    }
    if is_whole.all():
        return [shared | hover | {"y": mean, "line": stroke}]
    whole = {"y": np.where(is_whole, mean, np.nan), "line": stroke, "hoverinfo": "skip"}
    return [shared | hover | {"y": mean, "line": stroke | {"width": 1}}, shared | whole]


def _band(rows: Columns, colour: str, smoothing: float, log: bool, spread: str) -> list[Trace]:
    low, high, known = rows["low"], rows["high"], rows["runs"] > 0
    if spread != "range":
        error = np.nan_to_num(_error(rows, spread))
        low, high = rows["mean"] - error, rows["mean"] + error
        if log:  # which has no place for an edge at or below zero
            low = np.where(low > 0, low, rows["low"])
    edge = {"x": rows["x"][known], "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    lower, upper = (edge | {"y": curves.smoothed(y, smoothing)[known]} for y in (low, high))
    return [lower, upper | {"fill": "tonexty", "fillcolor": style.faded(colour, 0.16)}]
