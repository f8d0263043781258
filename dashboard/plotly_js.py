"""Serves Plotly's own copy of plotly.js, so that a browser keeps it, and keeps it compiled."""

from importlib import resources

import plotly
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Route

URL = f"./library/plotly-{plotly.__version__}.min.js"
_HEADERS = {
    "Cache-Control": "private, immutable, max-age=31536000",
    "Content-Encoding": "identity",  # or it would be compressed while all other requests wait
}


def _file(request: Request) -> FileResponse:
    path = resources.files("plotly") / "package_data" / "plotly.min.js"
    return FileResponse(str(path), headers=_HEADERS, media_type="text/javascript")


ROUTE = Route(URL.removeprefix("."), _file)
