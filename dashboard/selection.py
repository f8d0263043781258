"""The runs that the URL selects, the header of a run's pages, and editing a run."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import streamlit as st
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.dashboard import components, live, url, widgets
from tracker.errors import TrackerError
from tracker.render.figures import panels
from tracker.render.figures.agreement import agreement_figure, map_title
from tracker.render.figures.heading import heading
from tracker.render.figures.markup import muted, prose, tag
from tracker.runners.probe.events import UpdateEvent
from tracker.store import RunRow, Store
from tracker.store.replica_agreement import agreement
from tracker.store.series import Scope

_MAX_PROBLEMS = 5
READ_ONLY = "You may only read this data folder."
_LAST_RUN = "last-run"
# URL parameters that lose their meaning when another attempt, or another run, is chosen.
_ATTEMPT_PARAMS = ("from", "to", "step")
_MODEL_PARAMS = ("model", "module", "part", "parameter")
_RUN_PARAMS = (*_ATTEMPT_PARAMS, "attempt", "finding", "rank", "line", *_MODEL_PARAMS)


@dataclass(frozen=True)
class RunPage:
    store: Store
    run: Assessment
    scope: Scope

    @property
    def attempt(self) -> int:
        return self.scope.attempt or 0

    def draw_map(self, attempt: int) -> None:
        """The agreement map. A click opens the Ranks page at that step."""
        scope = replace(self.scope, attempt=attempt)
        if cells := agreement(self.store, self.run, scope):
            figure = agreement_figure(cells, scope, self.run.findings)
            target = url.here("ranks", attempt=attempt if self.run.attempts > 1 else None)
            components.chart(map_title(self.run, attempt), figure, zoom=True, click=target)


def labels(runs: Sequence[RunRow]) -> dict[str, str]:
    return {run.id: f"{run.name} · {run.id}" for run in runs}


def unreadable() -> Markup | None:
    problems = [f"{run_id}: {why}" for run_id, why in live.feed().store.problems().items()]
    title = f"{phrases.count(len(problems), 'run')} cannot be read"
    return panels.banner("warning", title, *problems[:_MAX_PROBLEMS]) if problems else None


def runs_or_stop() -> list[RunRow]:
    """All runs. Without any, the page only says how to record one."""
    runs, data = live.feed().runs(), live.feed().store.data
    if not runs:
        components.panel(
            "empty",
            unreadable(),
            tag("h1", "No runs yet"),
            tag("p", prose("Put `tracker run --` in front of the command that you already use:")),
            tag("pre", "tracker run -- torchrun --nproc-per-node 4 train.py"),
            tag("p", "Or record a healthy and a faulty example, or bring in old runs:"),
            tag("pre", "tracker demo\ntracker import path/to/tensorboard-logs"),
            muted(f"This page watches {data.path}. Set TRACKER_DIR to change that."),
        )
        live.watch(runs)
        st.stop()
    return runs


def named(name: str, strict: bool = False) -> list[RunRow]:
    """The runs that a parameter names, in any way that the command line accepts.

    One that is gone or unreadable gets a note. If `strict`, it is an error that all of them are.
    """
    known = {run.id: run for run in live.feed().runs()}
    given = [reference for reference in url.texts(name) if reference not in ("", "-")]
    found, errors = {}, []
    for reference in given:
        try:
            found[reference] = known.get(reference) or _resolved(reference)
        except TrackerError as error:
            errors.append(error)
    if strict and errors and not found:
        raise errors[0]
    if errors:
        reasons = [phrases.sentence(str(error)) for error in errors[:_MAX_PROBLEMS]]
        title = f"{phrases.count(len(errors), 'run')} in this URL cannot be shown"
        components.panel(f"missing {name}", panels.banner("warning", title, *reasons))
    ids = [found[reference].id if reference in found else reference for reference in given]
    if ids != given:
        url.change({name: ids})
    return list({run.id: run for run in found.values()}.values())


def _resolved(reference: str) -> RunRow:
    feed = live.feed()
    run_id = feed.store.resolve(reference).id
    feed.store.assessment(run_id)  # raises the reason, if the run cannot be read
    if all(run.id != run_id for run in feed.runs()):
        feed.runs(changed=True)
    return feed.store.run(run_id)


def chosen(strict: bool = True) -> list[RunRow]:
    """The runs in the URL. A page opened from the menu carries on with the last one."""
    runs = runs_or_stop()
    if not url.text("run"):
        last = [run.id for run in runs if run.id == st.session_state.get(_LAST_RUN)]
        url.change({"run": last or runs[0].id})
    found = named("run", strict)
    if found:
        st.session_state[_LAST_RUN] = found[0].id
    return found


@contextlib.contextmanager
def run_page(by_attempt: bool = False) -> Iterator[RunPage]:
    """Draws the heading before the page's body, and keeps the page live after it."""
    run_id = (chosen() or live.feed().runs())[0].id
    if url.texts("run") != [run_id]:  # as in the URL of an overlay
        url.change({"run": run_id})
    runs, store = live.feed().runs(), live.feed().store
    run = store.assessment(run_id)
    attempt = next((f.attempt for f in run.findings if f.is_alarm), max(run.attempts - 1, 0))
    left, right = st.columns([5, 2])
    with left:
        components.panel("heading", heading(store, run, live.colour(run_id)))
    with right, st.container(horizontal=True, horizontal_alignment="right"):
        widgets.choice("Run", "run", labels(runs), resets=_RUN_PARAMS, **widgets.NO_LABEL)
        edit_button(run_id)
        if by_attempt and run.attempts > 1:
            options = {str(number): f"attempt {number}" for number in range(run.attempts)}
            picked = widgets.choice(
                "Attempt", "attempt", options, str(attempt), _ATTEMPT_PARAMS, **widgets.NO_LABEL
            )
            attempt = int(picked)
    yield RunPage(store, run, Scope(run_id, attempt if by_attempt else None, url.window()))
    live.watch(runs, growing=run.ended_at is None)


def may_edit(run_ids: Iterable[str]) -> bool:
    return all(os.access(live.feed().store.data.run(run_id).path, os.W_OK) for run_id in run_ids)


def edit(run_ids: Iterable[str], update: UpdateEvent) -> None:
    feed = live.feed()
    for run_id in run_ids:
        feed.store.data.run(run_id).edit(update)
    feed.runs(changed=True)


def _tags_input(tags: list[str]) -> list[str]:
    """Plain text, since a multiselect drops what was typed without Enter."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(tags)
    typed = st.text_input("Tags", line.getvalue(), placeholder="Separated by commas")
    if typed == line.getvalue():
        return tags
    cells = next(csv.reader([typed], skipinitialspace=True), [])
    return list(dict.fromkeys(filter(None, map(str.strip, cells))))


def edit_button(run_id: str) -> None:
    if not may_edit([run_id]):
        st.button("Edit", disabled=True, help=READ_ONLY)
        return
    run = live.feed().store.run(run_id)
    with st.popover("Edit"), st.form(f"edit-{run_id}", border=False, width=340):
        update = UpdateEvent()
        if (name := st.text_input("Name", run.name).strip()) not in ("", run.name):
            update.name = name
        if (tags := _tags_input(run.tags)) != run.tags:
            update.tags = tags
        if (notes := st.text_area("Notes", run.notes or "")) != (run.notes or ""):
            update.notes = notes
        if (archived := st.checkbox("Archived", run.archived)) != run.archived:
            update.archived = archived
        if st.form_submit_button("Save", type="primary") and update != UpdateEvent():
            edit([run_id], update)
            st.rerun()
