"""The System page: CPU, memory and GPU use over time, by rank."""

from tracker.dashboard import components, live, selection, widgets
from tracker.render.figures import run_charts
from tracker.store.series import Source, quantities

_TITLES = {"cpu_percent": "CPU (% of a core)", "memory_bytes": "Memory (bytes)"}

with selection.run_page() as page:
    recorded = quantities(page.store, [page.run.run_id], Source.SYSTEM)
    if not recorded:
        how = "They are sampled while a job runs; a very short job may end before that."
        components.placeholder("No system metrics were recorded", how)
    colour = live.colour(page.run.run_id)
    for quantity in components.grid(sorted(recorded, key=lambda q: q.key not in _TITLES)):
        figure = run_charts.run_figure(page.store, page.run, page.scope, quantity, colour)
        figure.update_yaxes(rangemode="tozero", exponentformat="SI")
        components.chart(_TITLES.get(quantity.key, quantity.key), figure, zoom=True)
    widgets.zoom_reset()
