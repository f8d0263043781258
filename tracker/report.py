"""One run as a single HTML file that needs no server and no network."""

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from tracker import __version__
from tracker.assessment import Assessment
from tracker.figures import mesh, overview, panels, style, waits
from tracker.figures.agreement import agreement_figure
from tracker.figures.drift import drift_figures
from tracker.figures.markup import folded, join, section, tag
from tracker.store import Store
from tracker.store.series import Scope, Source, quantities, step_offsets
from tracker.store.series_agreement import agreement
from tracker.store.series_records import console_lines

_MOST_METRICS = 12
_MOST_LINES = 200
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
{title}<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 1200px; margin: 32px auto; padding: 0 24px; font-family: sans-serif; }}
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
    # The attempt in which things first went wrong; otherwise the last.
    attempt = next((f.attempt for f in run.findings if f.is_alarm), max(run.attempts - 1, 0))
    scope = Scope(run_id, attempt, offsets=step_offsets(store, run_id))
    lines = console_lines(store, run_id, most=_MOST_LINES)[0] if console else []
    body = tag(
        "body.tracker",
        panels.heading(run),
        panels.findings_panel(run),
        _hang(run),
        _curves(store, run, Scope(run_id, offsets=scope.offsets)),
        _ranks(store, run, scope),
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


def _hang(run: Assessment) -> Markup | None:
    for finding in waits.stalls(run.findings)[:1]:
        figure = waits.waits_figure(finding)
        return join(
            [figure and _chart("Who waits for whom", figure), waits.evidence_panel(finding)]
        )
    return None


def _curves(store: Store, run: Assessment, scope: Scope) -> Markup:
    shown = quantities(store, [run.run_id], Source.STEPS)
    shown += quantities(store, [run.run_id], Source.METRICS)[:_MOST_METRICS]
    charts = [_chart(overview.title(q), overview.run_figure(store, run, scope, q)) for q in shown]
    return tag("div.columns", charts)


def _ranks(store: Store, run: Assessment, scope: Scope) -> Markup | None:
    cells = agreement(store, run, scope)
    if cells is None:
        return None
    own = [f for f in run.findings if f.is_alarm and f.attempt == scope.attempt]
    named = [name for finding in own for name in finding.parameters][:1]
    placed = (p for p in run.placements if p.attempt == scope.attempt and p.parameter in named)
    first = next(placed, None)
    figures = drift_figures(store, run, scope, first) if first else {}
    drifts = [_chart(f"{named[0]}. {title}", figure) for title, figure in figures.items()]
    attempt = scope.attempt or 0
    return join(
        [
            _chart("Agreement and overflow", agreement_figure(cells, scope, run.findings)),
            tag("div.columns", drifts),
            section("Mesh", mesh.mesh_panel(run, attempt), mesh.placements_panel(run, attempt)),
        ]
    )
