"""The document that a browser gets for a page's URL: Streamlit's own, with a head start."""

from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from tracker.dashboard import components, menu, plotly_js

# Told where its server is, Streamlit connects at once. It would try two addresses first.
_SERVER = """window.__streamlit = {
  BACKEND_BASE_URL: new URL(".", location).href,
  HOST_CONFIG: { allowedOrigins: [location.origin], useExternalAuthToken: false },
};"""


def _route(page: menu.Page) -> Route:
    def document(request: Request) -> HTMLResponse:
        script = _SERVER
        if page.has_charts:
            script += f'{{ {components.asset("load_plotly.js")} plotly("{plotly_js.URL}"); }}'
        own = (resources.files("streamlit") / "static" / "index.html").read_text(encoding="utf-8")
        html = own.replace("</head>", f"<script>{script}</script></head>")
        return HTMLResponse(html, headers={"Cache-Control": "no-cache"})

    return Route("/" if page is menu.HOME else f"/{page.path}", document)


# Streamlit reserves `/media`, and answers it with its own document.
ROUTES = [_route(page) for page in menu.PAGES if page.path != "media"]
