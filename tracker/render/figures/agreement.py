"""The agreement map: for each rank and step, whether it matched its replicas or overflowed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import plotly.graph_objects as go
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.render import terminal
from tracker.render.figures import style, unchecked
from tracker.render.figures.markup import join, muted, prose, table, tag
from tracker.store.replica_agreement import Agreement, State, StepAgreement
from tracker.store.series import Scope

_MAX_ROWS = 16
_MAX_SUSPECTS = 6
_MAX_ATTEMPTS = 4
_MAX_PARAMETERS = 200
_LEGEND = {
    State.ABSENT: ("no step", "rgba(0,0,0,0)"),
    State.RECORDED: ("not compared", style.faded(style.GREY, 0.3)),
    State.AGREES: ("matches its replicas", style.faded(style.BLUE, 0.42)),
    State.NOTED: ("not equal, but no alarm", style.faded(style.BLUE, 0.16)),
    State.OVERFLOW: ("overflow", "#f0c437"),
    State.DIFFERS: ("differs", "#c8480a"),
}


def mapped_attempts(run: Assessment) -> list[int]:
    """The attempts whose maps are drawn: the first few with an alarm, and the last to train."""
    trained = {member.attempt for member in run.members if member.rank is not None and member.steps}
    with_alarm = sorted({f.attempt for f in run.findings if f.is_alarm} & trained)
    return sorted({*with_alarm[: _MAX_ATTEMPTS - 1], max(trained)}) if trained else []


def unmapped_note(run: Assessment) -> str | None:
    rest = set(range(run.attempts)).difference(mapped := mapped_attempts(run))
    if not rest or not mapped:
        return None
    return f"Not drawn: {'attempts' if len(rest) > 1 else 'attempt'} {phrases.spans(rest)}."


def of_attempt(title: str, run: Assessment, attempt: int) -> str:
    return f"{title}, attempt {attempt}" if run.attempts > 1 else title


def map_title(run: Assessment, attempt: int) -> str:
    return of_attempt("Agreement and overflow", run, attempt)


def _rank_rows(ranks: int, suspects: Sequence[int]) -> list[range]:
    """Few enough rows to label: ranges of ranks, with a row of its own for each suspect."""
    size = -(-ranks // _MAX_ROWS) if ranks > 2 * _MAX_ROWS else 1
    alone = [rank for rank in suspects if 0 <= rank < ranks][:_MAX_SUSPECTS]
    edges = {*range(0, ranks, size), ranks, *alone, *(rank + 1 for rank in alone)}
    return [range(start, end) for start, end in pairwise(sorted(edges))]


def agreement_figure(
    agreement: Agreement, scope: Scope, findings: Sequence[Finding] = ()
) -> go.Figure:
    states, first, width = agreement.states, agreement.first, agreement.width
    alarms = [f for f in findings if f.is_alarm and f.attempt == scope.attempt]
    few = [rank for f in alarms if len(f.ranks) <= _MAX_SUSPECTS for rank in f.ranks]
    differing = np.flatnonzero((states == State.DIFFERS).any(axis=1)).tolist()
    suspects = few + (differing if len(differing) <= _MAX_SUSPECTS else [])
    rows = _rank_rows(len(states), list(dict.fromkeys(suspects)))
    worst = np.stack([row.start + states[row.start : row.stop].argmax(axis=0) for row in rows])
    cells = np.take_along_axis(states, worst, axis=0)
    opens = np.take_along_axis(agreement.steps, worst, axis=0)
    steps = [
        f"step {start:,}" if width == 1 else f"steps {start:,}-{start + width - 1:,}"
        for start in range(first, first + cells.shape[1] * width, width)
    ]
    said = [_LEGEND[state][0] for state in State]
    text = [[f"{steps[c]}: {said[state]}" for c, state in enumerate(row)] for row in cells.tolist()]
    scale = [[(s + edge) / len(State), _LEGEND[s][1]] for s in State for edge in (0, 1)]
    figure = style.zoomed(
        scope.window,
        height=100 + len(rows) * (26 if len(rows) <= 8 else 17),
        xaxis_showgrid=False,
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False, "dtick": 1},
        legend={"itemclick": False, "itemdoubleclick": False},
    )
    heatmap = {
        "type": "heatmap",
        "z": cells,
        "x0": first + (width - 1) / 2,
        "dx": width,
        "y": [phrases.ranks(row) for row in rows],
        "text": text,
        "customdata": opens.tolist(),
        "zmin": -0.5,
        "zmax": len(State) - 0.5,
        "colorscale": scale,
        "showscale": False,
        "xgap": 1 if cells.shape[1] <= 80 else 0,
        "ygap": 2,
        "hovertemplate": "%{y}, %{text}<extra></extra>",
    }
    unchecked.add(figure, [heatmap])
    for state in np.unique(cells[cells > State.ABSENT]):
        style.legend_entry(figure, *_LEGEND[state])
    _mark_onsets(figure, alarms, rows, range(first, first + len(steps) * width + 1))
    return figure


def _mark_onsets(figure: go.Figure, alarms: list[Finding], rows: list[range], shown: range) -> None:
    onsets = [
        (finding.job_step, phrases.ranks(row), finding.kind)
        for finding in alarms
        if finding.job_step is not None and finding.job_step in shown
        for row in rows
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


def default_step(run: Assessment, attempt: int) -> tuple[int, int]:
    """The step to show first, which is where replicas diverged if they did; and the last step."""
    last = max((m.job_step for m in run.members if m.attempt == attempt), default=0)
    alarms = (f for f in run.findings if f.is_alarm and f.attempt == attempt)
    onsets = (f.job_step for f in alarms if "differing" in f.evidence and f.job_step is not None)
    return next(onsets, last), last


def differing_parameters(found: StepAgreement | None) -> dict[tuple[str, str], set[int]]:
    """By model and name, the ranks on which a parameter differs."""
    differing: dict[tuple[str, str], set[int]] = defaultdict(set)
    for finding, divergence in found.differing if found else ():
        for name in divergence.parameters if finding.is_alarm else ():
            differing[divergence.model, name].update(divergence.ranks)
    return differing


def step_panel(
    run: Assessment, step: int, found: StepAgreement | None, link: Callable[[str, str], str]
) -> Markup:
    """What the findings say about one step. `link` gives the URL for a model and a parameter."""
    differing = list(differing_parameters(found).items())
    rows = [
        (tag("a", name, href=link(model, name)), phrases.ranks(ranks))
        for (model, name), ranks in differing[:_MAX_PARAMETERS]
    ]
    notes = {
        finding.id: finding.summary
        for finding, divergence in (found.differing if found else ())
        if not (finding.is_alarm and divergence.parameters)
    }
    gaps = terminal.coverage_lines(run)[1:]
    return join(
        tag("p", tag("b", _step_text(found, len(differing), step))),
        bool(rows) and table(("Parameter", "Differs on"), rows, ".short"),
        len(differing) > len(rows) and muted(f"And {len(differing) - len(rows):,} more."),
        [tag("p", prose(note)) for note in notes.values()],
        bool(gaps) and run.attempts > 1 and muted("Of the last attempt:"),
        map(muted, gaps),
    )


def _step_text(found: StepAgreement | None, parameters: int, step: int) -> str:
    if found is None:
        return f"This attempt has no step {step:,}."
    if parameters:
        return f"Replicas of {phrases.count(parameters, 'parameter')} differ at step {step:,}."
    if any(finding.is_alarm for finding, _ in found.differing):
        return f"Replicas differ at step {step:,}."
    if found.differing:
        return f"Replicas are not equal at step {step:,}, which is no alarm."
    if found.is_compared:
        return f"No parameter differs from its replicas at step {step:,}."
    return f"Nothing could be compared at step {step:,}."
