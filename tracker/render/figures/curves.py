"""Lines over an x axis: a rank each, or a band from the lowest rank to the highest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tracker.analysis.findings import Finding
from tracker.render.figures import style, unchecked
from tracker.render.figures.unchecked import Trace
from tracker.store.buckets import Curve
from tracker.store.series import Window

STEP, SECONDS = "step", "seconds since the start"
_MAX_MARKS = 4
_FLAT = 1e-9
_REDONE_OPACITY = 0.45
VALUE = "%{y:.6~g}"
_AT = " at %{x:,.12~g}"

# Plain arrays: pandas would take longer than the query.
Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Line:
    name: str
    curve: Curve
    style_index: int
    findings: Sequence[Finding] = ()
    colour: str | None = None  # in place of the one that `style_index` gives


def curve_figure(
    lines: Sequence[Line],
    x_title: str = STEP,
    window: Window | None = None,
    smoothing: float = 0.0,
    log: bool = False,
) -> go.Figure:
    models = sorted({line.curve.model for line in lines})
    own_styles = iter(style.line_styles(line.colour for line in lines if line.colour))
    drawn, tables = [], []
    for index, line in enumerate(lines):
        place = line.style_index * len(models) + models.index(line.curve.model)
        colour, dash = next(own_styles) if line.colour else style.line_style(place)
        name = f"{line.curve.model}, {line.name}" if line.curve.model else line.name
        tables.append(buckets := columns_of(line.curve.buckets))
        traces = []
        for rows in _split_at_restarts(buckets):
            faint = {"opacity": _REDONE_OPACITY} if rows["redone"][0] else {}
            own = _traces(rows, line.curve.ranks > 1, colour, dash, smoothing)
            traces += [trace | faint for trace in own]
        drawn += named(traces, name, index)
    figure = figure_of(drawn, tables, x_title, window, log)
    _mark_findings(figure, lines)
    return figure


def columns_of(frame: pd.DataFrame) -> Columns:
    records = frame.to_numpy(float)
    return {name: records[:, place] for place, name in enumerate(frame.columns)}


def named(traces: list[Trace], name: str, index: int, limit: int = 60) -> list[Trace]:
    """The traces of one line, which share an entry in the legend."""
    shared = {"type": "scatter", "name": style.plain(name, limit), "legendgroup": str(index)}
    return [
        shared | {"showlegend": not order, "uid": f"line-{index}-{order}"} | trace
        for order, trace in enumerate(traces)
    ]


def figure_of(
    traces: list[Trace], tables: Sequence[Columns], x_title: str, window: Window | None, log: bool
) -> go.Figure:
    """`tables` have the lines' `x`, `low` and `high`."""
    scale = "log" if log else "linear"
    figure = style.zoomed(window, style.plain(x_title), hovermode="closest", yaxis_type=scale)
    if traces:
        x, low, high = (
            pd.Series(np.concatenate([t[c] for t in tables])) for c in ("x", "low", "high")
        )
        if around := _around_a_constant(low.min(), high.max(), log):
            figure.layout.yaxis.autorangeoptions = around
        if x.max() - x.min() <= (0.999 if x_title in (STEP, SECONDS) else 0):  # one moment
            figure.layout.xaxis.autorangeoptions = {"include": [x.min() - 1, x.max() + 1]}
    unchecked.add(figure, traces)
    return figure


def _around_a_constant(low: float, high: float, log: bool) -> dict[str, Any]:
    """Plotly would stretch the rounding of a constant's mean over the axis."""
    if not (high and high - low <= _FLAT * abs(high)):
        return {}
    edges = sorted([high / 2, high * 1.5])
    # `include` only widens, and on a linear axis Plotly has already put ±1 around a constant.
    return {"include": edges} if log else {"minallowed": edges[0], "maxallowed": edges[1]}


def _split_at_restarts(buckets: Columns) -> Iterator[Columns]:
    """One curve through all attempts, broken where x goes back; then the steps taken again."""
    kept, redone = np.flatnonzero(buckets["redone"] == 0), np.flatnonzero(buckets["redone"])
    parts = np.split(kept, 1 + np.flatnonzero(np.diff(buckets["x"][kept]) < 0))
    parts += np.split(redone, 1 + np.flatnonzero(np.diff(buckets["attempt"][redone])))
    return (_taken(buckets, part) for part in parts if len(part))


def _taken(rows: Columns, which: np.ndarray) -> Columns:
    return {name: column[which] for name, column in rows.items()}


def smoothed(values: np.ndarray, smoothing: float) -> np.ndarray:
    if not smoothing:
        return values
    means = pd.Series(values).ewm(alpha=1 - smoothing, ignore_na=True).mean()
    return np.where(np.isnan(values), np.nan, means)


def line_mode(values: np.ndarray) -> str:
    return "lines" if np.isfinite(values).sum() > 3 else "lines+markers"


def _traces(
    rows: Columns, has_ranks: bool, colour: str, dash: str, smoothing: float
) -> list[Trace]:
    """The line itself first, then what lies around it."""
    # Several values at one x, as over an epoch, are drawn like those of several ranks.
    band = has_ranks or ((rows["first_x"] == rows["last_x"]) & (rows["low"] < rows["high"])).any()
    stroke = {
        "mode": line_mode(rows["mean"]),
        "line": {"color": colour, "width": 1.7, "dash": dash},
    }
    faint = {"mode": "lines", "line": {"color": style.faded(colour, 0.4), "width": 1}}
    if band or smoothing:
        what = "smoothed" if smoothing else "mean"
        hover = {"text": spans(rows), "hovertemplate": f"{what} {VALUE} %{{text}}"}
        traces = [{"x": rows["x"], "y": smoothed(rows["mean"], smoothing)} | stroke | hover]
    else:
        traces = [_extremes(rows) | stroke]
    if band:
        finite = _taken(rows, np.isfinite(rows["mean"]))
        fill = {"fill": "tonexty", "fillcolor": style.faded(colour, 0.16)}
        traces.append(_edge(finite, "low", "min", has_ranks) | faint)
        traces.append(_edge(finite, "high", "max", has_ranks) | faint | fill)
    elif smoothing:
        traces.append(_extremes(rows) | faint)
    return traces + crosses(rows, colour)


def crosses(rows: Columns, colour: str) -> list[Trace]:
    """Above the line, where a value was not finite."""
    broken, highs = (rows[name][np.isfinite(rows[name])] for name in ("broken_x", "high"))
    if not len(broken):
        return []
    marks = {"x": broken, "y": np.full(len(broken), highs.max() if len(highs) else 1.0)}
    look = {"mode": "markers", "marker": {"symbol": "x", "color": colour, "size": 8}}
    return [marks | look | {"hovertemplate": f"NaN or infinite{_AT}"}]


def spans(rows: Columns) -> list[str]:
    """A mean belongs to its whole bucket, and to no step in the middle of it."""
    return [
        f"at {_number(first)}" if first == last else f"over {_number(first)} to {_number(last)}"
        for first, last in zip(rows["first_x"].tolist(), rows["last_x"].tolist(), strict=True)
    ]


def _number(x: float) -> str:
    return f"{round(x, 3):,.15g}" if abs(x) >= 1 else f"{x:.6g}"


def _edge(rows: Columns, column: str, name: str, has_ranks: bool) -> Trace:
    """One side of a band: each extreme where it occurred, and whose it was if that is clear."""
    owners = rows[f"{column}_rank"]
    known = (rows["low"] < rows["high"]) & np.isfinite(owners) & has_ranks
    ranks = [
        f", rank {rank:.0f}" if is_known else ""
        for rank, is_known in zip(owners.tolist(), known.tolist(), strict=True)
    ]
    hover = {"text": ranks, "hovertemplate": f"{name} {VALUE}{_AT}%{{text}}"}
    return {"x": rows[f"{column}_x"], "y": rows[column]} | hover


def _extremes(rows: Columns) -> Trace:
    """Each bucket's lowest and highest value where they occurred, so that a spike survives."""
    differ = rows["low"] < rows["high"]
    lows_at = np.where(np.isnan(rows["low_x"]), rows["x"], rows["low_x"])
    x = np.concatenate([lows_at, rows["high_x"][differ]])
    y = np.concatenate([rows["low"], rows["high"][differ]])
    order = np.argsort(x, kind="stable")
    return {"x": x[order], "y": y[order], "hovertemplate": VALUE + _AT}


def _mark_findings(figure: go.Figure, lines: Sequence[Line]) -> None:
    marks: dict[tuple[str, int, int], tuple[float, Finding]] = {}
    for line in lines:
        for finding in line.findings:
            if finding.job_step is None or not finding.is_alarm:
                continue
            rows = line.curve.buckets[line.curve.buckets["attempt"] == finding.attempt]
            # A job that hangs or dies does so one step after its last.
            if rows["first_step"].min() - 1 <= finding.job_step <= rows["last_step"].max() + 1:
                reached = rows[rows["last_step"] >= finding.job_step]
                own = reached.iloc[0] if len(reached) else rows.iloc[-1]
                steps, xs = own[["first_step", "last_step"]], own[["first_x", "last_x"]]
                x = float(np.interp(finding.job_step, steps.astype(float), xs.astype(float)))
                marks.setdefault((finding.kind, finding.attempt, finding.job_step), (x, finding))
    for row, (x, finding) in enumerate(list(marks.values())[:_MAX_MARKS]):
        style.vertical_line(figure, x, finding.kind, style.SEVERITY_COLOURS[finding.severity], row)
