"""Serves the CSV file of each chart that a visitor has on the page, made only when asked for."""

import contextlib
import secrets
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import plotly.graph_objects as go
import streamlit as st
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracker.render.figures import chart_data

_STATE = "chart-files"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class _Shown:
    token: str = field(default_factory=lambda: secrets.token_urlsafe(12))
    figures: dict[str, go.Figure] = field(default_factory=dict)
    fresh: set[str] = field(default_factory=set)


# Each is held by its visitor's session, and goes with it.
_BY_TOKEN: weakref.WeakValueDictionary[str, _Shown] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def page() -> Iterator[None]:
    """The charts of the page before stay in sight, and are served, until this one is whole."""
    shown = st.session_state.setdefault(_STATE, _Shown())
    _BY_TOKEN[shown.token], shown.fresh = shown, set()
    yield
    shown.figures = {key: shown.figures[key] for key in shown.fresh}


def link(key: str, figure: go.Figure) -> str:
    shown = st.session_state[_STATE]
    shown.figures[key] = figure
    shown.fresh.add(key)
    return f"./download/{shown.token}/{key}"


def _file(request: Request) -> Response:
    try:
        figure = _BY_TOKEN[request.path_params["token"]].figures[request.path_params["key"]]
    except KeyError:
        raise HTTPException(404) from None
    return Response(chart_data.csv_of(figure), media_type="text/csv", headers=_HEADERS)


ROUTE = Route("/download/{token}/{key}", _file)
