"""The Changes page: what differs between two runs, or with one run, what it recorded."""

import functools

import streamlit as st

from tracker.analysis.changes import Changes, Setup
from tracker.dashboard import components, live, selection, url, widgets
from tracker.exporters.code import as_zip
from tracker.render.figures import changes as figures
from tracker.render.figures.markup import page_url
from tracker.store.code import recorded_attempts, setup_of

_SIDES = {"reference": "A", "candidate": "B"}


def _chosen(role: str, options: dict[str, str]) -> Setup | None:
    store, side = live.feed().store, _SIDES[role]
    resets = (f"{role}-attempt", "file")
    if not (run_id := widgets.choice(f"Run {side}", role, options, resets=resets)):
        return None
    attempts = {str(number): f"attempt {number}" for number in recorded_attempts(store, run_id)}
    if len(attempts) < 2:
        return setup_of(store, run_id)
    last = list(attempts)[-1]
    attempt = widgets.choice(f"Attempt of {side}", f"{role}-attempt", attempts, last, width=130)
    return setup_of(store, run_id, int(attempt))


def _link(setup: Setup, path: str) -> str:
    attempt = {"reference-attempt": setup.attempt if len(setup.attempts) > 1 else None}
    return page_url("changes", reference=setup.run_id, file=path, **attempt)


def _one_run(setup: Setup) -> None:
    if setup.files:
        with st.container(horizontal=True, vertical_alignment="bottom"):
            path = widgets.choice("File", "file", list(setup.files), width=350)
            download, name = functools.partial(as_zip, setup), f"{setup.run_id}-code.zip"
            st.download_button("Download all", download, name, "application/zip", on_click="ignore")
        components.panel("file", figures.file_panel(setup, path))
    else:
        components.placeholder("This run recorded no code", f"That is because {setup.why_no_code}.")
    components.panel("setup", figures.setup_panel(setup, _link))


selection.runs_or_stop()
for role in _SIDES:
    selection.named(role)  # puts ids in the place of names
runs = live.feed().runs()
options = {"": "Choose a run"} | selection.labels(runs)
with st.container(horizontal=True, vertical_alignment="bottom"):
    a, b = (_chosen(role, options) for role in _SIDES)
    swapped = {
        f"{role}{ending}": url.text(f"{other}{ending}")
        for role, other in zip(_SIDES, reversed(_SIDES), strict=True)
        for ending in ("", "-attempt")
    }
    st.button("Swap", on_click=url.choose, args=(swapped,))
if a and b:
    colours = [live.colour(run.run_id) for run in (a, b)]
    components.panel("changes", figures.changes_panel(Changes(a, b), colours, _link))
elif one := a or b:
    _one_run(one)
else:
    components.placeholder(
        "What changed between two runs?",
        "Choose two runs to see their config, code, packages and environment side by side. "
        "Choose one to read its code.",
        "tracker diff RUN_A RUN_B",
    )
live.watch(runs)
