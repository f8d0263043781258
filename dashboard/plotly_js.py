"""Serves Plotly's own copy of plotly.js, so that a browser keeps it, and keeps it compiled."""

from importlib import resources

import plotly
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

URL = f"./library/plotly-{plotly.__version__}.min.js"
# Chromium then compiles it on another thread, and not piece by piece while the page waits.
COMPILE_HINT = b"//# allFunctionsCalledOnLoad\n"
_HEADERS = {
    "Cache-Control": "private, immutable, max-age=31536000",
    "Content-Encoding": "identity",  # or it would be compressed while all other requests wait
}


def _file(request: Request) -> Response:
    script = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return Response(COMPILE_HINT + script, headers=_HEADERS, media_type="text/javascript")


ROUTE = Route(URL.removeprefix("."), _file)
