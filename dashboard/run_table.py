"""The table of the Runs page: a row for each run, or for each group with its runs beneath."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from markupsafe import Markup

from tracker.analysis import phrases
from tracker.dashboard import live, search, url
from tracker.dashboard.groups import Group
from tracker.render.figures import panels
from tracker.render.figures.markup import page_url, swatch, table, tag, time_text, value_text
from tracker.store import RunRow

_HEADERS = {
    "name": "Run",
    "status": "Status",
    "health": "Health",
    "steps": "Steps",
    "loss": "Loss",
    "ranks": "Ranks",
    "started": "Started (UTC)",
}


def of_runs(runs: Sequence[RunRow], columns: Sequence[str], sort: str) -> Markup:
    return _table(runs, columns, sort, (_run_row(run, columns) for run in runs))


def of_groups(groups: Sequence[Group], columns: Sequence[str], sort: str) -> Markup:
    def rows() -> Iterator[list[object]]:
        for group in groups:
            yield _group_row(group, columns)
            if group.name in url.texts("open"):
                for run in search.ordered(group.runs, sort):
                    box, name, *rest = _run_row(run, columns)
                    yield [box, tag("span.member", name), *rest]

    return _table([run for group in groups for run in group.runs], columns, sort, rows())


def _table(
    runs: Sequence[RunRow], columns: Sequence[str], sort: str, rows: Iterable[list[object]]
) -> Markup:
    def header(column: str, title: str) -> Markup:
        arrow = {column: " ↑", f"-{column}": " ↓"}.get(sort, "")
        target = url.here("", sort=f"-{column}" if sort == column else column)
        return tag("a", title + arrow, href=target, title=column)

    titles = _HEADERS | {column: column.partition(".")[2] for column in columns}
    return table([_pick(runs, "The rows below"), *(header(*item) for item in titles.items())], rows)


def _pick(runs: Sequence[RunRow], title: str) -> Markup:
    """Ticks them all, or unticks them if all are ticked."""
    picked, ids = url.texts("pick"), dict.fromkeys(run.id for run in runs)
    more = not ids.keys() <= set(picked)
    others = [run_id for run_id in picked if run_id not in ids]
    target = url.here("", pick=list(dict.fromkeys([*picked, *ids])) if more else others)
    return tag("a", "all" if more else "none", href=target, title=title)


def _run_row(run: RunRow, columns: Sequence[str]) -> list[object]:
    box = {"type": "checkbox", "name": "pick", "value": run.id}
    name = tag("a", run.name, href=page_url("run", run=run.id), title=run.notes or run.id)
    tags = [[" ", tag("span.pill.quiet", label)] for label in run.tags]
    return [
        tag("input", **box, aria_label=f"Select {run.name}"),
        [swatch(live.colour(run.id)), name, tags],
        panels.status_pill(run.status),
        panels.health(run.errors, run.warnings),
        f"{run.steps:,}",
        value_text(run.final_loss),
        tag("span", f"{run.world_size:,}" if run.world_size else "", title=run.layout),
        time_text(run.started_at),
        *(value_text(search.value(run, column)) for column in columns),
    ]


def _group_row(group: Group, columns: Sequence[str]) -> list[object]:
    runs, opened = group.runs, url.texts("open")
    name = tag(
        "a.fold",
        swatch(live.colour(runs[-1].id)),
        group.name,
        href=url.here("", open=url.toggled(opened, group.name)),
        title=group.name,
        aria_expanded=str(group.name in opened).lower(),
    )
    statuses = Counter(run.status for run in runs)
    return [
        _pick(runs, f"The runs of {group.name}"),
        name,
        [
            tag("span.tally", f"{n:,} ", panels.status_pill(status))
            for status, n in statuses.items()
        ],
        panels.health(sum(run.errors for run in runs), sum(run.warnings for run in runs)),
        _range([run.steps for run in runs]),
        _figure(group, "loss"),
        _range([run.world_size for run in runs if run.world_size]),
        time_text(runs[0].started_at),
        *((_figure if c.startswith("summary.") else _shared)(group, c) for c in columns),
    ]


def _range(numbers: Sequence[int]) -> str:
    ends = sorted({min(numbers), max(numbers)}) if numbers else []
    return " to ".join(f"{end:,}" for end in ends)


def _shared(group: Group, column: str) -> object:
    distinct = group.distinct(column)
    if len(distinct) == 1:
        return value_text(distinct[0])
    return tag("span.muted", phrases.count(len(distinct), "value"))


def _figure(group: Group, column: str) -> object:
    """The mean and standard deviation, and the runs that they rest on."""
    if (found := group.mean(column)) is None:
        return _shared(group, column)
    spread = found.std is not None and f" ± {found.std:.3g}"
    runs = f"n={found.runs:,}" + (
        f" of {len(group.runs):,}" if found.runs < len(group.runs) else ""
    )
    broken = found.not_finite > 0 and f", {found.not_finite:,} not finite"
    return [value_text(found.mean), spread, " ", tag("small", runs, broken)]
