"""The run that a page is about, and the heading that such pages share."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import streamlit as st
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.dashboard import controls, editing, elements, live, location
from tracker.errors import TrackerError
from tracker.render.figures import panels
from tracker.render.figures.markup import tag
from tracker.store import RunRow, Store
from tracker.store.series import Scope

_MOST_PROBLEMS = 5
_LAST_RUN = "last-run"
_OF_ONE_RUN = ("attempt", "from", "to", "step", "parameter", "model", "finding", "rank", "line")


@dataclass(frozen=True)
class Current:
    store: Store
    run: Assessment
    scope: Scope

    @property
    def attempt(self) -> int:
        return self.scope.attempt or 0


def labels(runs: Sequence[RunRow]) -> dict[str, str]:
    return {run.id: f"{run.name} · {run.id}" for run in runs}


def unreadable() -> Markup | None:
    problems = [f"{run_id}: {why}" for run_id, why in live.feed().store.problems().items()]
    title = f"{phrases.count(len(problems), 'run')} cannot be read"
    return panels.banner("warning", title, *problems[:_MOST_PROBLEMS]) if problems else None


def runs_or_stop() -> list[RunRow]:
    """All runs. Without any, the page only says how to record one."""
    runs = live.feed().runs()
    if not runs:
        elements.panel(
            "empty",
            unreadable(),
            tag("h1", "No runs yet"),
            tag(
                "p",
                "Put ",
                tag("code", "tracker run --"),
                " in front of the command that you already use:",
            ),
            tag("pre", "tracker run -- torchrun --nproc-per-node 4 train.py"),
            tag("p", "Or record a healthy and a faulty example, or bring in old runs:"),
            tag("pre", "tracker demo\ntracker import path/to/tensorboard-logs"),
            tag(
                "p.muted",
                f"This page watches {live.feed().data.path}. TRACKER_DIR names another folder.",
            ),
        )
        live.watch(runs)
        st.stop()
    return runs


def named(name: str, strict: bool = False) -> list[RunRow]:
    """The runs that a parameter names, in any way that the command line accepts.

    One that is gone or unreadable gets a note. If `strict`, it is an error that all of them are.
    """
    known = {run.id: run for run in live.feed().runs()}
    given = [reference for reference in location.texts(name) if reference not in ("", "-")]
    found, errors = {}, []
    for reference in given:
        try:
            found[reference] = known.get(reference) or _resolved(reference)
        except TrackerError as error:
            errors.append(error)
    if strict and errors and not found:
        raise errors[0]
    if errors:
        told = [phrases.sentence(str(error)) for error in errors[:_MOST_PROBLEMS]]
        title = f"{phrases.count(len(errors), 'run')} of this address cannot be shown"
        elements.panel(f"missing {name}", panels.banner("warning", title, *told))
    ids = [found[reference].id if reference in found else reference for reference in given]
    if ids != given:
        location.change({name: ids})
    return list({run.id: run for run in found.values()}.values())


def _resolved(reference: str) -> RunRow:
    feed = live.feed()
    run_id = feed.store.resolve(reference).id
    feed.store.assessment(run_id)  # raises the reason, if the run cannot be read
    if all(run.id != run_id for run in feed.runs()):
        feed.runs(changed=True)
    return feed.store.run(run_id)


def chosen() -> list[RunRow]:
    """The runs in the address. A page opened from the menu carries on with the last one."""
    runs = runs_or_stop()
    if not location.text("run"):
        last = [run.id for run in runs if run.id == st.session_state.get(_LAST_RUN)]
        location.change({"run": last or runs[0].id})
    found = named("run", strict=True)
    if found:
        st.session_state[_LAST_RUN] = found[0].id
    return found


@contextlib.contextmanager
def run_page(by_attempt: bool = True) -> Iterator[Current]:
    """Draws the heading before the page's body, and keeps the page live after it."""
    run_id = (chosen() or live.feed().runs())[0].id
    if location.texts("run") != [run_id]:  # as in the address of an overlay
        location.change({"run": run_id})
    runs, store = live.feed().runs(), live.feed().store
    run = store.assessment(run_id)
    attempt = next((f.attempt for f in run.findings if f.is_alarm), max(run.attempts - 1, 0))
    left, right = st.columns([5, 2])
    with left:
        elements.panel("heading", panels.heading(run))
    with right, st.container(horizontal=True, horizontal_alignment="right"):
        controls.choice(
            "Run", "run", labels(runs), resets=_OF_ONE_RUN, label_visibility="collapsed"
        )
        editing.edit_button(run_id)
        if by_attempt and run.attempts > 1:
            options = {str(number): f"attempt {number}" for number in range(run.attempts)}
            picked = controls.choice(
                "Attempt",
                "attempt",
                options,
                str(attempt),
                ("from", "to", "step"),
                label_visibility="collapsed",
            )
            attempt = int(picked)
    scope = Scope(run_id, attempt, location.window())
    yield Current(store, run, scope)
    live.watch(runs, growing=run.ended_at is None)
