"""Lines over steps or time: a rank each, or a band from the lowest rank to the highest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tracker.analysis.findings import Finding
from tracker.render.figures import style
from tracker.store.series import Curve, Window

_MAX_MARKS = 4
_FLAT = 1e-9
_REDONE_OPACITY = 0.45
_VALUE = "%{y:.6~g}"
_HOVER = _VALUE + " at %{x:,.6~f}"


@dataclass(frozen=True)
class Line:
    name: str
    curve: Curve
    style_index: int
    findings: Sequence[Finding] = ()


def curve_figure(
    lines: Sequence[Line],
    x_title: str = "step",
    window: Window | None = None,
    smoothing: float = 0.0,
    log: bool = False,
) -> go.Figure:
    scale = "log" if log else "linear"
    figure = style.zoomed(window, x_title, hovermode="closest", yaxis_type=scale)
    models = sorted({line.curve.model for line in lines})
    for index, line in enumerate(lines):
        colour, dash = style.line_style(
            line.style_index * len(models) + models.index(line.curve.model)
        )
        name = f"{line.curve.model}, {line.name}" if line.curve.model else line.name
        for position, rows in enumerate(_split_at_restarts(line.curve.buckets)):
            traces = _traces(rows, line.curve.ranks > 1, colour, dash, smoothing)
            for order, trace in enumerate(traces):
                trace.update(name=style.plain(name), legendgroup=str(index))
                trace.update(showlegend=not (position or order))
                trace.update(uid=f"line-{line.style_index}-{index}-{position}-{order}")
                trace.update(opacity=_REDONE_OPACITY if position else None)
            figure.add_traces(traces)
    _mark_findings(figure, lines)
    _widen_flat_axes(figure, lines)
    return figure


def _split_at_restarts(buckets: pd.DataFrame) -> list[pd.DataFrame]:
    """One curve through all attempts; then, for each, the steps that a later one took again."""
    kept, redone, resumed_at = [], [], np.inf
    for _, rows in reversed(list(buckets.groupby("attempt"))):
        kept.append(rows[rows["x"] < resumed_at])
        redone.append(rows[rows["x"] >= resumed_at])
        resumed_at = min(resumed_at, rows["x"].min())
    return [pd.concat(kept[::-1]), *filter(len, redone[::-1])] if kept else []


def _widen_flat_axes(figure: go.Figure, lines: Sequence[Line]) -> None:
    """Plotly would stretch the rounding of a constant's mean, or of one moment, over an axis."""
    buckets = [line.curve.buckets for line in lines if len(line.curve.buckets)]
    if not buckets:
        return
    rows = pd.concat(buckets)
    low, high = rows["low"].min(), rows["high"].max()
    if high and high - low <= _FLAT * abs(high):
        edges = sorted([high / 2, high * 1.5])
        if figure.layout.yaxis.type == "log":
            figure.update_yaxes(autorangeoptions_include=edges)
        else:  # `include` only widens, and Plotly has already put ±1 around a constant
            figure.update_yaxes(autorangeoptions={"minallowed": edges[0], "maxallowed": edges[1]})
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
    if band or smoothing:
        what = "smoothed" if smoothing else "mean"
        hover = {"text": _spans(rows), "hovertemplate": f"{what} {_VALUE} %{{text}}"}
        traces = [go.Scatter(x=rows["x"], y=mean, mode=mode, line=stroke, **hover)]
    else:
        traces = [_extremes(rows, mode, stroke)]
    if band:
        finite = rows.dropna(subset="mean")
        fill = {"fill": "tonexty", "fillcolor": style.faded(colour, 0.16)}
        traces.append(_edge(finite, "low", "min").update(line=faint))
        traces.append(_edge(finite, "high", "max").update(line=faint, **fill))
    elif smoothing:
        traces.append(_extremes(rows, "lines", faint))
    if len(broken := rows["broken_x"].dropna()):
        level = rows["high"].max() if rows["high"].count() else 1.0
        cross = {"symbol": "x", "color": colour, "size": 8}
        marks = go.Scatter(x=broken, y=np.full(len(broken), level), mode="markers", marker=cross)
        traces.append(marks.update(hovertemplate="NaN or infinite at %{x:,.6~f}"))
    return traces


def _spans(rows: pd.DataFrame) -> list[str]:
    """A mean belongs to its whole bucket, and to no step in the middle of it."""
    return [
        f"at {first:,.12g}" if first == last else f"over {first:,.12g} to {last:,.12g}"
        for first, last in rows[["first_x", "last_x"]].round(3).to_numpy()
    ]


def _edge(rows: pd.DataFrame, column: str, name: str) -> go.Scatter:
    """One side of a band: each extreme where it occurred, and whose it was if that is clear."""
    differ = (rows["low"] < rows["high"]) & rows[f"{column}_rank"].notna()
    ranks = [
        f", rank {rank:.0f}" if is_known else ""
        for rank, is_known in zip(rows[f"{column}_rank"], differ, strict=True)
    ]
    hover = {"text": ranks, "hovertemplate": f"{name} {_HOVER}%{{text}}"}
    return go.Scatter(x=rows[f"{column}_x"], y=rows[column], mode="lines", **hover)


def _extremes(rows: pd.DataFrame, mode: str, line: dict[str, object]) -> go.Scatter:
    """Each bucket's lowest and highest value where they occurred, so that a spike survives."""
    x = np.concatenate([rows["low_x"].fillna(rows["x"]), rows["high_x"].fillna(rows["x"])])
    points = pd.DataFrame({"x": x, "y": np.concatenate([rows["low"], rows["high"]])})
    points = points.drop_duplicates().sort_values("x", kind="stable")
    return go.Scatter(x=points["x"], y=points["y"], mode=mode, line=line, hovertemplate=_HOVER)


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
