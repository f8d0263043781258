"""The button that saves the page's URL under a name, and lists, replaces and deletes such views."""

import os
from collections.abc import Callable
from urllib.parse import urlencode

import streamlit as st
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.dashboard import components, live, menu, selection, url
from tracker.dashboard.saved_views import MAX_NAME, SavedViews, View
from tracker.errors import TrackerError
from tracker.render.figures.markup import muted, page_url, tag

_OUTCOME = "view-outcome"
_PAGES = {page.path: page for page in menu.PAGES}


def button(page: str) -> None:
    """`page` is the path of the one that is open."""
    data = live.feed().store.data
    saved = SavedViews(data)
    views, problems = saved.read()
    known = {run.id for run in live.feed().runs()}
    with st.popover("Views"):
        listed = [_link(view, known) for view in views if view.page in _PAGES]
        empty = not views and "No view is saved. A view keeps the runs, filters and charts you see."
        components.panel("views", listed, map(muted, [empty, *problems]))
        if not os.access(data.path, os.W_OK):
            components.notes("views", f"{selection.READ_ONLY} Copy the URL to keep this view.")
            return
        names = [view.name for view in views]
        _save_form(saved, page, names)
        if names:
            _change_form(saved, page, names)
        components.notes("views", st.session_state.pop(_OUTCOME, None))


def _link(view: View, known: set[str]) -> Markup:
    page, runs = _PAGES[view.page], set(view.parameters.get("run", [])) - {"-"}
    target = f"{page_url('' if page is menu.HOME else page.path)}{urlencode(view.parameters, True)}"
    gone = len(runs - known)
    about = [
        page.title,
        gone > 0 and f", {gone:,} of its {phrases.count(len(runs), 'run')} deleted",
    ]
    return tag("p", tag("a", view.name, href=target), tag("span.muted", " · ", about))


def _save_form(saved: SavedViews, page: str, names: list[str]) -> None:
    with st.form("save-view", border=False, width=300, clear_on_submit=True):
        name = st.text_input("Save this view as", max_chars=MAX_NAME).strip()
        if st.form_submit_button("Save view", type="primary"):
            if name in names:
                st.session_state[_OUTCOME] = (
                    "That name is taken. Replace the view, or choose another."
                )
            else:
                _attempt(lambda: saved.save(name, page, url.parameters()), "Saved.")


def _change_form(saved: SavedViews, page: str, names: list[str]) -> None:
    with st.form("change-view", border=False, width=300):
        name = st.selectbox("Change a saved view", names, None, placeholder="Choose a view")
        with st.container(horizontal=True):
            replace, delete = map(st.form_submit_button, ("Replace with this one", "Delete"))
        if name is not None and replace:
            _attempt(lambda: saved.save(name, page, url.parameters()), "Replaced.")
        elif name is not None and delete:
            _attempt(lambda: saved.delete(name), "Deleted.")


def _attempt(change: Callable[[], None], done: str) -> None:
    try:
        change()
    except TrackerError as error:
        done = phrases.sentence(str(error))
    st.session_state[_OUTCOME] = done
    st.rerun()
