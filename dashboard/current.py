"""The run that a page is about, and the heading that such pages share."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import streamlit as st
from markupsafe import Markup

from tracker import phrases
from tracker.assessment import Assessment
from tracker.dashboard import controls, editing, elements, live, location
from tracker.figures import panels
from tracker.figures.agreement import agreement_figure
from tracker.figures.markup import tag
from tracker.store import RunRow, Store
from tracker.store.series import Scope, step_offsets
from tracker.store.series_agreement import agreement

_MOST_PROBLEMS = 5
_LAST_RUN = "last-run"
_OF_ONE_RUN = ("attempt", "from", "to", "step", "parameter", "model", "finding", "rank", "media")


@dataclass(frozen=True)
class Current:
    store: Store
    run: Assessment
    scope: Scope

    @property
    def attempt(self) -> int:
        return self.scope.attempt or 0

    def draw_agreement(self) -> None:
        """The map of ranks and steps. A click opens the parameters at that step."""
        if cells := agreement(self.store, self.run, self.scope):
            elements.titled_chart(
                "Agreement and overflow",
                agreement_figure(cells, self.scope, self.run.findings),
                zoom=True,
                click=location.here("ranks"),
                offset=self.scope.offset,
            )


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


def named(name: str) -> list[RunRow]:
    """The runs that a parameter names, in any way that the command line accepts."""
    feed = live.feed()
    known = {run.id: run for run in feed.runs()}
    given = [reference for reference in location.texts(name) if reference not in ("", "-")]
    ids = [text if text in known else feed.store.resolve(text).id for text in given]
    if not known.keys() >= set(ids):
        known = {run.id: run for run in feed.runs(changed=True)}
    if ids != given:
        location.change({name: ids})
    return [known.get(run_id) or _unlisted(run_id) for run_id in dict.fromkeys(ids)]


def _unlisted(run_id: str) -> RunRow:
    store = live.feed().store
    store.assessment(run_id)  # raises the reason, if the run cannot be read
    return store.run(run_id)


def chosen() -> list[RunRow]:
    """The runs in the address. A page opened from the menu carries on with the last one."""
    runs = runs_or_stop()
    if not location.text("run"):
        last = [run.id for run in runs if run.id == st.session_state.get(_LAST_RUN)]
        location.change({"run": last or runs[0].id})
    found = named("run")
    if found:
        st.session_state[_LAST_RUN] = found[0].id
    return found


@contextlib.contextmanager
def run_page(by_attempt: bool = True) -> Iterator[Current]:
    """Draws the heading before the page's body, and keeps the page live after it."""
    run_id = (chosen() or live.feed().runs())[0].id
    runs, store = live.feed().runs(), live.feed().store
    run = store.assessment(run_id)
    attempt = max(run.attempts - 1, 0)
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
    scope = Scope(run_id, attempt, location.window(), offsets=step_offsets(store, run_id))
    yield Current(store, run, scope)
    live.watch(runs, growing=run.ended_at is None)
