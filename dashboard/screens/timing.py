"""The Step time page: phases over steps and by rank, and samples a second."""

from tracker.dashboard import components, live, selection, widgets
from tracker.render.figures.step_times import phases_figure, ranks_figure, rate_figure, shown_ranks
from tracker.store import step_times

_ON_GPU = "Timed on the GPU: data is the time for which it waited for the DataLoader."
_WAITS = "The rank that waits least is the one that the others wait for."


def _phases(page: selection.RunPage) -> None:
    by_step, by_rank = step_times.phases(page.store, page.scope)
    if by_rank.empty:
        components.placeholder(
            "No step was timed by phase",
            "Phases are timed from the second step of a torch optimizer under `tracker run`.",
        )
        return
    figure = phases_figure(by_step, page.scope.window)
    remarks = [_ON_GPU] if by_rank["on_gpu"].any() else []
    components.chart("Step time by phase", figure, zoom=True, remarks=remarks)
    remarks = [_WAITS] if len(by_rank) > 1 else []
    if len(shown := shown_ranks(by_rank)) < len(by_rank):
        remarks.append(f"These are the {len(shown)} of {len(by_rank):,} that wait least and most.")
    components.chart("Mean step by rank", ranks_figure(shown), remarks=remarks)


def _throughput(page: selection.RunPage) -> None:
    rates = step_times.throughput(page.store, page.scope)
    counts = [count for count in ("samples", "tokens") if rates[count].notna().any()]
    if not counts:
        components.placeholder(
            "Samples could not be counted",
            "That takes a DataLoader that makes the batches, and a backward pass for each.",
        )
    for count in components.grid(counts):
        figure = rate_figure(
            rates.dropna(subset=count), count, page.scope.window, live.colour(page.run.run_id)
        )
        components.chart(f"{count.capitalize()} a second", figure, zoom=True)


with selection.run_page() as page:
    widgets.zoom_reset()
    _phases(page)
    _throughput(page)
