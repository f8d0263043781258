"""One run as a single HTML file that needs no server and no network."""

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from tracker import __version__
from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.render.figures import agreement, hang, mesh, panels, run_charts, style
from tracker.render.figures.drift import drift_figures, furthest
from tracker.render.figures.heading import heading
from tracker.render.figures.markup import folded, join, muted, section, tag
from tracker.store import Store, replica_agreement
from tracker.store.script_output import console_lines
from tracker.store.series import Scope, Source, quantities

_MAX_METRICS = 12
_MAX_LINES = 200
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
{title}<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 1200px; margin: 32px auto; padding: 0 16px; font-family: sans-serif; }}
{styles}</style></head>
{body}
<script>{plotly}</script>
<script>
for (const chart of document.querySelectorAll(".chart")) {{
  Plotly.newPlot(chart, JSON.parse(chart.dataset.figure));
}}
</script></html>
""")


def report(store: Store, run_id: str, console: bool = True) -> str:
    run = store.assessment(run_id)
    lines = console_lines(store, run_id, limit=_MAX_LINES)[0] if console else []
    body = tag(
        "body.tracker",
        heading(store, run),
        panels.findings_panel(run),
        panels.alerts_panel(run),
        map(_hang, hang.stalls(run.findings)[:1]),
        _curves(store, run),
        [_ranks(store, run, attempt) for attempt in agreement.mapped_attempts(run)],
        muted(agreement.unmapped_note(run)),
        panels.about_panel(run),
        bool(lines) and folded("The last lines of output", panels.console_panel(lines)),
        tag("p.muted", f"Written by tracker {__version__}."),
    )
    return str(
        _PAGE.format(
            policy=_POLICY,
            title=tag("title", f"{run.description.name or run_id}: {run.status}"),
            styles=Markup(style.stylesheet()),
            body=body,
            plotly=Markup(get_plotlyjs()),
        )
    )


def _chart(title: str, figure: go.Figure) -> Markup:
    drawn = to_json_plotly(figure.to_plotly_json() | {"config": style.CONFIG})
    return section(
        title, tag("div.chart", data_figure=drawn, style=f"height: {figure.layout.height}px")
    )


def _hang(finding: Finding) -> Markup:
    figure = hang.waits_figure(finding)
    return join(figure and _chart("Who waits for whom", figure), hang.evidence_panel(finding))


def _curves(store: Store, run: Assessment) -> Markup:
    metrics = run_charts.logged(store, run)
    charts = [
        _chart(run_charts.title(q), run_charts.run_figure(store, run, Scope(run.run_id), q))
        for q in quantities(store, [run.run_id], Source.STEPS) + metrics[:_MAX_METRICS]
    ]
    rest = [quantity.key for quantity in metrics[_MAX_METRICS:]]
    note = bool(rest) and tag("p.muted", f"Not drawn: {phrases.listed(rest)}.")
    return join(tag("div.columns", charts), note)


def _ranks(store: Store, run: Assessment, attempt: int) -> Markup | None:
    scope = Scope(run.run_id, attempt)
    if (cells := replica_agreement.agreement(store, run, scope)) is None:
        return None
    alarms = (f for f in run.findings if f.is_alarm and f.attempt == attempt)
    drifts = []
    if first := next(filter(None, (furthest(run, finding) for finding in alarms)), None):
        figures = drift_figures(store, run, scope, first).items()
        drifts = [_chart(f"{first.parameter}. {title}", figure) for title, figure in figures]
    the_map = agreement.agreement_figure(cells, scope, run.findings)
    layout = mesh.mesh_panel(run, attempt), mesh.placements_panel(run, attempt)
    return join(
        _chart(agreement.map_title(run, attempt), the_map),
        tag("div.columns", drifts),
        section(agreement.of_attempt("Mesh", run, attempt), *layout),
    )
