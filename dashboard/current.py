"""The run that a page is about, and the heading that such pages share."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import streamlit as st

from tracker.assessment import Assessment
from tracker.dashboard import controls, editing, elements, live, location
from tracker.figures import panels
from tracker.figures.markup import tag
from tracker.store import RunRow, Store
from tracker.store.series import Scope, step_offsets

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


def labels(runs: Sequence[RunRow]) -> dict[str, str]:
    return {run.id: f"{run.name} · {run.id}" for run in runs}


def runs_or_stop() -> list[RunRow]:
    """All runs. Without any, the page only says how to record one."""
    runs = live.feed().runs()
    if not runs:
        elements.panel(
            "empty",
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


def resolve(reference: str, runs: Sequence[RunRow]) -> str:
    """An address may name a run in any way that the command line accepts."""
    if any(run.id == reference for run in runs):
        return reference
    return live.feed().store.resolve(reference).id


def last_run(runs: Sequence[RunRow]) -> str:
    remembered = st.session_state.get(_LAST_RUN)
    return next((run.id for run in runs if run.id == remembered), runs[0].id)


@contextlib.contextmanager
def run_page(by_attempt: bool = True) -> Iterator[Current]:
    """Draws the heading before the page's body, and keeps the page live after it."""
    runs, store = runs_or_stop(), live.feed().store
    run_id = resolve(location.text("run") or last_run(runs), runs)
    if location.text("run") != run_id:
        location.change({"run": run_id})
    st.session_state[_LAST_RUN] = run_id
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
            chosen = controls.choice(
                "Attempt",
                "attempt",
                options,
                str(attempt),
                ("from", "to", "step"),
                label_visibility="collapsed",
            )
            attempt = int(chosen)
    scope = Scope(run_id, attempt, location.window(), offsets=step_offsets(store, run_id))
    yield Current(store, run, scope)
    live.watch(runs, growing=run.ended_at is None)
