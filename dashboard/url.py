"""The page's URL holds its whole state, so every view has a link and survives a refresh."""

import math
from collections.abc import Mapping
from typing import Any

import streamlit as st

from tracker.render.figures.markup import page_url
from tracker.store.series import Window

_UNSEEN = "urls-unseen"
_JUST_CHOSEN = "just-chosen"


def text(name: str, default: str = "") -> str:
    return st.query_params.get(name, default)


def texts(name: str) -> list[str]:
    return list(dict.fromkeys(st.query_params.get_all(name)))


def integers(name: str) -> list[int]:
    return [int(value) for value in texts(name) if value.isdecimal() and len(value) < 16]


def integer(name: str) -> int | None:
    return next(iter(integers(name)), None)


def window() -> Window | None:
    try:
        start, end = float(text("from")), float(text("to"))
    except ValueError:
        return None
    return (start, end) if start < end and math.isfinite(end - start) else None


def _merged(params: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in {**params, **changes}.items() if v not in (None, "", [])}


def parameters() -> dict[str, list[str]]:
    return {name: texts(name) for name in st.query_params}


def change(changes: Mapping[str, Any]) -> None:
    """None, or an empty value, takes a parameter away."""
    st.query_params.from_dict(_merged(parameters(), changes))


def choose(changes: Mapping[str, Any]) -> None:
    """A change from a widget's callback.

    A browser that has not yet heard of the choice before this one sends the URL from before
    both, so that choice is carried over.
    """
    sent = parameters()
    outdated, latest = st.session_state.get(_UNSEEN, ([], sent))
    outdated, base = (outdated, latest) if sent in outdated else ([], sent)
    st.query_params.from_dict(_merged(base, changes))
    st.session_state[_UNSEEN] = [*outdated, base], parameters()
    st.session_state[_JUST_CHOSEN] = True


def begin() -> None:
    """Called as a page starts to be drawn. A URL that no widget sent is meant, as by Back."""
    if not st.session_state.pop(_JUST_CHOSEN, False):
        st.session_state.pop(_UNSEEN, None)


def here(page: str, **changes: Any) -> str:
    """A link to a page, with the current parameters and some changes."""
    return page_url(page, **_merged(parameters(), changes))


def toggled(values: list[str], value: str) -> list[str]:
    """With the value if it was not among them, and otherwise without."""
    return [one for one in values if one != value] if value in values else [*values, value]
