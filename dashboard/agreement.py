"""The map of ranks and steps, on a page."""

from dataclasses import replace

from tracker.dashboard import current, elements, location
from tracker.render.figures.agreement import agreement_figure, map_title
from tracker.store.series_agreement import agreement


def draw(page: current.Current, attempt: int) -> None:
    """A click opens the parameters at that step."""
    run, scope = page.run, replace(page.scope, attempt=attempt)
    if cells := agreement(page.store, run, scope):
        elements.titled_chart(
            map_title(run, attempt),
            agreement_figure(cells, scope, run.findings),
            zoom=True,
            click=location.here("ranks", attempt=attempt if run.attempts > 1 else None),
        )
