"""Lines over steps or time: a rank each, or a band from the lowest rank to the highest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tracker.figures import style
from tracker.findings import Finding
from tracker.store.series import Curve, Window

_MOST_MARKS = 4
_FLAT = 1e-9
_UNDONE_OPACITY = 0.45
_HOVER = "%{y:.6~g} at %{x:,.6~f}"


@dataclass(frozen=True)
class Line:
    name: str
    curve: Curve
    pen: int
    findings: Sequence[Finding] = ()


def curve_figure(
    lines: Sequence[Line],
    x_title: str = "step",
    window: Window | None = None,
    smoothing: float = 0.0,
    log: bool = False,
) -> go.Figure:
    figure = style.blank(x_title=x_title, showlegend=True, hovermode="closest")
    figure.update_layout(yaxis_type="log" if log else "linear")
    for index, line in enumerate(lines):
        colour, dash = style.pen(line.pen)
        for position, rows in enumerate(_stretches(line.curve.buckets)):
            traces = _traces(rows, line.curve.ranks > 1, colour, dash, smoothing)
            for order, trace in enumerate(traces):
                trace.update(name=style.plain(line.name), legendgroup=str(index))
                trace.update(showlegend=not (position or order))
                trace.update(uid=f"line-{line.pen}-{index}-{position}-{order}")
                trace.update(opacity=_UNDONE_OPACITY if position else None)
            figure.add_traces(traces)
    _mark_findings(figure, lines)
    _widen_flat_axes(figure, lines)
    return style.show_window(figure, window)


def _stretches(buckets: pd.DataFrame) -> list[pd.DataFrame]:
    """One curve through all attempts; then, for each, the steps that a later one took again."""
    kept, undone, resumed_at = [], [], np.inf
    for _, rows in reversed(list(buckets.groupby("attempt"))):
        kept.append(rows[rows["x"] < resumed_at])
        undone.append(rows[rows["x"] >= resumed_at])
        resumed_at = min(resumed_at, rows["x"].min())
    return [pd.concat(kept[::-1]), *filter(len, undone[::-1])] if kept else []


def _widen_flat_axes(figure: go.Figure, lines: Sequence[Line]) -> None:
    """Plotly would stretch the rounding of a constant's mean, or of one moment, over an axis."""
    buckets = [line.curve.buckets for line in lines if len(line.curve.buckets)]
    if not buckets:
        return
    rows = pd.concat(buckets)
    low, high = rows["low"].min(), rows["high"].max()
    if high and high - low <= _FLAT * abs(high):
        figure.update_yaxes(autorangeoptions_include=[high / 2, high * 1.5])
    first, last = rows["x"].min(), rows["x"].max()
    if last - first < 1:
        figure.update_xaxes(autorangeoptions_include=[first - 1, last + 1])


def _traces(
    rows: pd.DataFrame, band: bool, colour: str, dash: str, smoothing: float
) -> list[go.Scatter]:
    """The line itself first, then what lies around it."""
    stroke = {"color": colour, "width": 1.7, "dash": dash}
    faint = {"color": style.faded(colour, 0.4), "width": 1}
    mode = "lines" if rows["mean"].count() > 3 else "lines+markers"
    mean = rows["mean"].ewm(alpha=1 - smoothing, ignore_na=True).mean().where(rows["mean"].notna())
    x, y = (rows["x"], mean) if band or smoothing else _extremes(rows)
    traces = [go.Scatter(x=x, y=y, mode=mode, line=stroke, hovertemplate=_HOVER)]
    if band:
        finite = rows.dropna(subset="mean")
        edge = {"x": finite["x"], "mode": "lines", "line": faint}
        traces.append(go.Scatter(y=finite["low"], hovertemplate=f"min {_HOVER}", **edge))
        fill = {"fill": "tonexty", "fillcolor": style.faded(colour, 0.16)}
        traces.append(go.Scatter(y=finite["high"], hovertemplate=f"max {_HOVER}", **edge, **fill))
    elif smoothing:
        x, y = _extremes(rows)
        traces.append(go.Scatter(x=x, y=y, mode="lines", line=faint, hoverinfo="skip"))
    if len(broken := rows["broken_x"].dropna()):
        level = rows["high"].max() if rows["high"].count() else 1.0
        traces.append(
            go.Scatter(
                x=broken,
                y=np.full(len(broken), level),
                mode="markers",
                marker={"symbol": "x", "color": colour, "size": 8},
                hovertemplate="NaN or infinite at %{x:,.6~f}",
            )
        )
    return traces


def _extremes(rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Each bucket's lowest and highest value where they occurred, so that a spike survives."""
    x = np.concatenate([rows["low_x"].fillna(rows["x"]), rows["high_x"].fillna(rows["x"])])
    points = pd.DataFrame({"x": x, "y": np.concatenate([rows["low"], rows["high"]])})
    points = points.drop_duplicates().sort_values("x", kind="stable")
    return points["x"], points["y"]


def _mark_findings(figure: go.Figure, lines: Sequence[Line]) -> None:
    marks: dict[tuple[str, int, int], tuple[float, Finding]] = {}
    for line in lines:
        for finding in line.findings:
            if finding.step is None or not finding.is_alarm:
                continue
            rows = line.curve.buckets
            rows = rows[rows["attempt"] == finding.attempt]
            # A job that hangs or dies does so one step after its last.
            if rows["first_step"].min() - 1 <= finding.step <= rows["last_step"].max() + 1:
                reached = rows.loc[rows["last_step"] >= finding.step, "x"]
                x = reached.iloc[0] if len(reached) else rows["x"].iloc[-1]
                marks.setdefault((finding.kind, finding.attempt, finding.step), (x, finding))
    for row, (x, finding) in enumerate(list(marks.values())[:_MOST_MARKS]):
        style.mark(figure, x, finding.kind, style.SEVERITY_COLOURS[finding.severity], row)


def histogram_figure(edges: Sequence[float | str], counts: Sequence[float | str]) -> go.Figure:
    bounds = np.array(edges, float)
    bars = go.Bar(
        x=(bounds[1:] + bounds[:-1]) / 2,
        y=np.array(counts, float),
        width=np.diff(bounds),
        marker_color=style.BLUE,
    )
    return style.blank().add_trace(bars)
