"""Widgets whose value is a parameter of the URL.

Streamlit reads labels as Markdown and the options of a select box as text, so recorded text goes
into options only.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import streamlit as st

from tracker.dashboard import url

NO_LABEL: dict[str, Any] = {"label_visibility": "collapsed"}

Options = Mapping[str, str] | Iterable[str]  # values, with labels unless they are their own


def _labels(options: Options) -> Mapping[str, str]:
    return options if isinstance(options, Mapping) else {value: value for value in options}


def _bound(
    name: str,
    value: Any,
    resets: Sequence[str] = (),
    written: Callable[[Any], Any] = lambda value: value,
    shown: Callable[[Any], Any] = lambda value: value,
) -> dict[str, Any]:
    """The key and callback of a widget that starts at `value`.

    When the URL has moved by other means, such as Back, a new widget takes the old one's place.
    Setting the old one's value may have no effect, as in a closed popover, and it would later
    report its own value as the user's choice.
    """
    state = f"shown-{name}"
    generation, showing = st.session_state.get(state, (0, None))
    generation += showing != shown(value)
    st.session_state[state] = generation, shown(value)
    key = f"control-{name}-{generation}"
    last = written(value)

    def store() -> None:
        nonlocal last
        picked = st.session_state[key]
        # Streamlit also calls this for a widget that is gone, if the browser still sends its value.
        if written(picked) == last:
            return
        last = written(picked)
        if st.session_state[state][0] == generation:
            st.session_state[state] = generation, shown(picked)
        url.choose(dict.fromkeys(resets) | {name: last})

    return {"key": key, "on_change": store}


def choice(
    label: str,
    name: str,
    options: Options,
    default: str | None = None,
    resets: Sequence[str] = (),
    **look: Any,
) -> str:
    """One of `options`. `resets` are the parameters that depend on it."""
    options, value = _labels(options), url.text(name)
    if value not in options:
        value = str(default) if default in options else next(iter(options))
    bound = _bound(name, value, resets, shown=options.get)
    index = list(options).index(value)
    st.selectbox(label, list(options), index, format_func=options.__getitem__, **bound, **look)
    return value


def choices(
    label: str, name: str, options: Options, default: Sequence[str] = (), **look: Any
) -> list[str]:
    """Any of `options`. The URL says `-` for none, where none is not the default."""
    options = _labels(options)
    values = [value for value in url.texts(name) or default if value in options]
    bound = _bound(
        name,
        values,
        written=lambda picked: picked or ("-" if default else None),
        shown=lambda picked: list(map(options.get, picked)),
    )
    st.multiselect(label, list(options), values, format_func=options.__getitem__, **bound, **look)
    return values


def ranks(offered: Iterable[int], **look: Any) -> list[int]:
    options = {str(rank): f"rank {rank}" for rank in offered}
    return list(map(int, choices("Ranks", "rank", options, **look)))


def switch(label: str, name: str, resets: Sequence[str] = ()) -> bool:
    value = url.text(name) == "1"
    st.toggle(label, value, **_bound(name, value, resets, lambda on: "1" if on else None))
    return value


def fraction(label: str, name: str, **look: Any) -> float:
    """From 0 to 0.99, kept in the URL in hundredths."""
    value = min(url.integer(name) or 0, 99) / 100
    bound = _bound(
        name, value, written=lambda v: round(v * 100) or None, shown=lambda v: round(v * 100)
    )
    st.slider(label, 0.0, 0.99, value, **bound, **look)
    return value


def number(label: str, name: str, default: int, most: int, **look: Any) -> int:
    given = url.integer(name)
    value = min(default if given is None else given, most)
    st.number_input(label, 0, value=value, **_bound(name, value, written=str), **look)
    return value


def search(placeholder: str, name: str, resets: Sequence[str] = ()) -> str:
    value = url.text(name)
    bound = _bound(name, value, resets)
    st.text_input("Search", value, placeholder=placeholder, **bound, **NO_LABEL)
    return value


def editor(label: str, name: str, value: str, action: str, resets: Sequence[str] = ()) -> bool:
    """Text of several lines, which goes into the URL when sent. True if it just was."""
    bound = _bound(name, value, resets)
    with st.form(f"form-{name}", border=False):
        st.text_area(label, value, key=bound["key"], height=170)
        return st.form_submit_button(action, type="primary", on_click=bound["on_change"])


def zoom_reset() -> None:
    if url.window():
        st.button("Reset zoom", on_click=url.choose, args=({"from": None, "to": None},))
