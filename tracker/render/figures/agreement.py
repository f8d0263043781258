"""The map of ranks and steps: who agrees, who differs, who overflowed."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.render.figures import style
from tracker.store.series import Scope
from tracker.store.series_agreement import Agreement, State

_MOST_ROWS = 16
_MOST_SINGLED_OUT = 6
_MAX_ATTEMPTS = 4
_LEGEND = {
    State.ABSENT: ("no step", "rgba(0,0,0,0)"),
    State.RECORDED: ("not compared", style.faded(style.GREY, 0.3)),
    State.AGREES: ("agrees with its copies", style.faded(style.BLUE, 0.42)),
    State.NOTED: ("not equal, and no alarm", style.faded(style.BLUE, 0.16)),
    State.OVERFLOW: ("overflow", "#f0c437"),
    State.DIFFERS: ("differs", "#c8480a"),
}


def mapped_attempts(run: Assessment) -> list[int]:
    """Those whose maps tell a run's story: the ones that have an alarm, and the last to train."""
    trained = {member.attempt for member in run.members if member.rank is not None and member.steps}
    troubled = sorted({f.attempt for f in run.findings if f.is_alarm} & trained)
    return sorted({*troubled[: _MAX_ATTEMPTS - 1], max(trained)}) if trained else []


def unmapped_note(run: Assessment) -> str | None:
    rest = set(range(run.attempts)).difference(mapped := mapped_attempts(run))
    if not rest or not mapped:
        return None
    return f"Not drawn: {'attempts' if len(rest) > 1 else 'attempt'} {phrases.spans(rest)}."


def of_attempt(title: str, run: Assessment, attempt: int) -> str:
    return f"{title}, attempt {attempt}" if run.attempts > 1 else title


def map_title(run: Assessment, attempt: int) -> str:
    return of_attempt("Agreement and overflow", run, attempt)


def rank_rows(ranks: int, singled_out: Sequence[int]) -> list[range]:
    """Few enough rows to label: stretches of ranks, with a row of its own for each suspect."""
    size = -(-ranks // _MOST_ROWS) if ranks > 2 * _MOST_ROWS else 1
    alone = [rank for rank in singled_out if 0 <= rank < ranks][:_MOST_SINGLED_OUT]
    edges = {*range(0, ranks, size), ranks, *alone, *(rank + 1 for rank in alone)}
    return [range(start, end) for start, end in pairwise(sorted(edges))]


def agreement_figure(
    agreement: Agreement, scope: Scope, findings: Sequence[Finding] = ()
) -> go.Figure:
    states, width = agreement.states, agreement.width
    alarms = [f for f in findings if f.is_alarm and f.attempt == scope.attempt]
    few = [rank for f in alarms if len(f.ranks) <= _MOST_SINGLED_OUT for rank in f.ranks]
    differing = np.flatnonzero((states == State.DIFFERS).any(axis=1)).tolist()
    suspects = few + (differing if len(differing) <= _MOST_SINGLED_OUT else [])
    rows = rank_rows(len(states), list(dict.fromkeys(suspects)))
    worst = np.stack([row.start + states[row.start : row.stop].argmax(axis=0) for row in rows])
    cells = np.take_along_axis(states, worst, axis=0)
    opens = np.take_along_axis(agreement.steps, worst, axis=0)
    labels = [phrases.ranks(row) for row in rows]
    first = agreement.first
    steps = [
        f"step {start:,}" if width == 1 else f"steps {start:,}-{start + width - 1:,}"
        for start in range(first, first + cells.shape[1] * width, width)
    ]
    text = [[f"{steps[c]}: {_LEGEND[state][0]}" for c, state in enumerate(row)] for row in cells]
    scale = [[(s + edge) / len(State), _LEGEND[s][1]] for s in State for edge in (0, 1)]
    figure = style.blank(
        height=100 + len(rows) * (26 if len(rows) <= 8 else 17),
        x_title="step",
        xaxis_showgrid=False,
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False, "dtick": 1},
        legend={"itemclick": False, "itemdoubleclick": False},
        showlegend=True,
    )
    figure.add_heatmap(
        z=cells,
        x0=first + (width - 1) / 2,
        dx=width,
        y=labels,
        text=text,
        customdata=opens.tolist(),
        zmin=-0.5,
        zmax=len(State) - 0.5,
        colorscale=scale,
        showscale=False,
        xgap=1 if cells.shape[1] <= 80 else 0,
        ygap=2,
        hovertemplate="%{y}, %{text}<extra></extra>",
    )
    for state in np.unique(cells[cells > State.ABSENT]):
        style.key(figure, *_LEGEND[state])
    _mark_onsets(figure, alarms, rows, labels, range(first, first + len(steps) * width + 1))
    return style.show_window(figure, scope.window)


def _mark_onsets(
    figure: go.Figure,
    findings: Sequence[Finding],
    rows: Sequence[range],
    labels: Sequence[str],
    shown: range,
) -> None:
    onsets = [
        (finding.job_step, label, str(finding.kind))
        for finding in findings
        if finding.job_step is not None and finding.job_step in shown
        for row, label in zip(rows, labels, strict=True)
        if not set(row).isdisjoint(finding.ranks)
    ]
    if onsets:
        x, y, kinds = zip(*onsets, strict=True)
        figure.add_scatter(
            x=x,
            y=y,
            text=kinds,
            name="a finding begins",
            **style.ONSET,
            hovertemplate="%{y}, step %{x:,}: %{text}<extra></extra>",
        )
