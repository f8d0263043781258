"""The Step time page: phases over steps and by rank, and samples a second."""

from tracker.dashboard import components, selection, widgets
from tracker.render.figures.step_times import phases_figure, ranks_figure, rate_figure, shown_ranks
from tracker.store import step_times


def _phases(page: selection.RunPage) -> None:
    by_rank = step_times.phases_by_rank(page.store, page.scope)
    if by_rank.empty:
        components.placeholder(
            "No step was timed by phase",
            "Phases are timed from the second step of a torch optimizer under `tracker run`.",
        )
        return
    figure = phases_figure(step_times.phases_by_step(page.store, page.scope), page.scope.window)
    components.chart("Step time by phase", figure, zoom=True)
    components.chart("Mean step by rank", ranks_figure(shown := shown_ranks(by_rank)))
    components.notes(
        "phases",
        len(shown) < len(by_rank)
        and f"Of {len(by_rank):,} ranks, these are the {len(shown)} that wait least and most.",
        len(by_rank) > 1 and "The rank that waits least is the one that the others wait for.",
        bool(by_rank["on_gpu"].any())
        and "Timed on the GPU: data is the time for which it waited for the DataLoader.",
    )


def _throughput(page: selection.RunPage) -> None:
    rates = step_times.throughput(page.store, page.scope)
    counts = [count for count in ("samples", "tokens") if rates[count].notna().any()]
    if not counts:
        components.placeholder(
            "Samples could not be counted",
            "That takes a DataLoader that makes the batches, and a backward pass for each.",
        )
    for count in components.grid(counts):
        figure = rate_figure(rates.dropna(subset=count), count, page.scope.window)
        components.chart(f"{count.capitalize()} a second", figure, zoom=True)


with selection.run_page() as page:
    widgets.zoom_reset()
    _phases(page)
    _throughput(page)
