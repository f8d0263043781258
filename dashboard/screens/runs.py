"""The Runs page: those that need attention, then every run, to search, sort and select."""

from collections.abc import Sequence

import streamlit as st
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.dashboard import (
    components,
    groups,
    live,
    run_table,
    search,
    selection,
    url,
    view_menu,
    widgets,
)
from tracker.render.figures import panels
from tracker.render.figures.markup import muted, page_url, prose, swatch, tag
from tracker.runners.probe.events import UpdateEvent
from tracker.store import RunRow

_PAGE = 100
_MAX_CARDS = 3
_SHOW = {
    "active": "Not archived",
    "attention": "Needs attention",
    **{str(status): phrases.sentence(status) for status in Status},
    "archived": "Archived",
    "all": "All",
}


def _needs_attention(run: RunRow) -> bool:
    broken = run.status in (Status.HUNG, Status.FAILED, Status.LOST)
    return not run.archived and bool(broken or run.errors or run.warnings)


def _headline(runs: Sequence[RunRow]) -> list[Markup]:
    active = [run for run in runs if not run.archived]
    running = sum(run.ended_at is None for run in active)
    counts = f"{phrases.count(len(active), 'run')}, {running} in progress."
    # Those still holding machines first: there, acting now saves the most.
    wrong = sorted(filter(_needs_attention, runs), key=lambda run: run.ended_at is not None)
    if not wrong:
        return [tag("h1", "Nothing is wrong"), tag("p.muted", f"{counts} None has a finding.")]
    title = f"{phrases.count(len(wrong), 'run')} {'needs' if len(wrong) == 1 else 'need'} attention"
    show_all = tag("a", f" Show all {len(wrong):,}.", href=page_url("", show="attention"))
    cards = tag("div.attention", map(_card, wrong[:_MAX_CARDS]))
    hint = [" Archive a run once it is dealt with.", len(wrong) > _MAX_CARDS and show_all]
    return [tag("h1", title), tag("p.muted", counts, hint), cards]


def _card(run: RunRow) -> Markup:
    findings = live.feed().store.assessment(run.id).findings
    cause = next((f for f in findings if f.is_alarm and not f.resolved), None)
    kind = cause and tag("span.muted", cause.kind)
    name = tag(
        "a", swatch(live.colour(run.id)), tag("b", run.name), href=page_url("run", run=run.id)
    )
    return tag(
        f"div.card.{cause.severity if cause else 'warning'}",
        tag("div.head", name, panels.status_pill(run.status), kind),
        tag("p", prose(cause.summary) if cause else "It did not finish, and no finding says why."),
    )


def _shown(run: RunRow, show: str) -> bool:
    if show in ("all", "archived"):
        return show == "all" or run.archived
    if show == "attention":
        return _needs_attention(run)
    return not run.archived and show in ("active", run.status)


def _filtered(runs: Sequence[RunRow]) -> tuple[list[RunRow], list[str], list[str]]:
    """The runs, the columns to show and those to group by."""
    projects = sorted({run.project for run in runs if run.project})
    tags = sorted({name for run in runs for name in run.tags})
    columns = search.extra_columns(runs)
    with st.container(horizontal=True):
        query = widgets.search("Search, or compare: lr<0.01", "q")
        show = widgets.choice("Show", "show", _SHOW, width=170, **widgets.NO_LABEL)
        project, tagged = "", []
        if projects:
            options = {"": "All projects"} | {name: name for name in projects}
            project = widgets.choice("Project", "project", options, width=170, **widgets.NO_LABEL)
        if tags:
            tagged = widgets.choices(
                "Tags", "tag", tags, placeholder="Tags", width=200, **widgets.NO_LABEL
            )
        kept = [
            run
            for run in runs
            if _shown(run, show) and project in ("", run.project) and set(tagged) <= set(run.tags)
        ]
        kept = [run for run in kept if search.matches(run, query)]
        offered = groups.columns(kept or runs)
        by = widgets.choices(
            "Group by", "group", offered, placeholder="Group by", width=200, **widgets.NO_LABEL
        )
        with st.popover("Columns", disabled=not columns):
            usual = search.usual_columns(kept)
            chosen = widgets.choices("Config and summary", "column", columns, usual, width=330)
        view_menu.button("runs")
    components.notes("search", *search.hints(runs, query))
    return kept, chosen, by


def _actions(picked: Sequence[RunRow], listed: Sequence[RunRow], by: Sequence[str]) -> None:
    ids = [run.id for run in picked]
    with st.container(horizontal=True, vertical_alignment="center"):
        overlay = page_url("metrics", run=ids, group=by) if ids else None
        pair = {"reference": ids[1], "candidate": ids[0]} if len(ids) == 2 else None
        with st.container(width=280):
            links = [
                tag("a.button.primary", "Overlay", href=overlay),
                tag("a.button", "Changes", href=pair and page_url("changes", **pair)),
                tag("a.button", "Compare", href=pair and page_url("compare", **pair)),
            ]
            components.panel("actions", tag("div.buttons", links))
        restore = bool(ids) and all(run.archived for run in picked)
        allowed = selection.may_edit(ids)
        if st.button(
            "Restore" if restore else "Archive",
            disabled=not (ids and allowed),
            help=None if allowed else selection.READ_ONLY,
        ):
            selection.edit(ids, UpdateEvent(archived=not restore))
            url.change({"pick": None})
            st.rerun()
        if len(ids) == 1:
            selection.edit_button(ids[0])
        components.panel("selected", tag("p.muted", _selected(ids, listed)))


def _selected(ids: Sequence[str], listed: Sequence[RunRow]) -> list[object]:
    if not ids:
        return ["Tick runs to overlay, compare or edit them."]
    elsewhere = len(set(ids) - {run.id for run in listed})
    return [
        f"{len(ids):,} selected",
        elsewhere > 0 and f", {elsewhere:,} of them not listed below",
        ". ",
        tag("a", "Clear", href=url.here("", pick=None)),
    ]


runs = selection.runs_or_stop()
components.panel("headline", _headline(runs), selection.unreadable())
kept, columns, by = _filtered(runs)
sort, picked = url.text("sort", "" if by else "-started"), set(url.texts("pick"))
most = url.integer("most") or _PAGE
if by:
    found = groups.grouped(kept, by)
    shown = search.ordered(found, sort, groups.Group.value)[:most]
    listed, total = [run for group in shown for run in group.runs], len(found)
    body = run_table.of_groups(shown, columns, sort)
else:
    listed, total = search.ordered(kept, sort)[:most], len(kept)
    body = run_table.of_runs(listed, columns, sort)
_actions([run for run in runs if run.id in picked], listed, by)
more = tag("a", f"Show more of {total:,}", href=url.here("", most=most + _PAGE))
every = tag("a", "Show every run.", href=page_url("", show="all"))
body = body if kept else tag("p", "No run matches. ", every)
legend = muted(bool(by and kept) and "Figures are the mean ± the standard deviation over n runs.")
components.panel("runs", body, total > most and tag("p", more), legend)
live.watch(runs)
