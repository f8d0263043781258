"""Does what the first page would wait for, while the browser is still loading Streamlit."""

import contextlib
import gc
import importlib
import inspect
import pkgutil
import threading
from collections.abc import AsyncIterator

from tracker.dashboard import live
from tracker.errors import TrackerError
from tracker.render import figures
from tracker.render.figures import style, unchecked

_IMPORTED_ON_USE = "PIL.Image", "tracker.dashboard.run_table", "tracker.dashboard.view_menu"
_IMPORTING = threading.Lock()


@contextlib.asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    threading.Thread(target=_warm_up, daemon=True).start()
    yield


def wait_for_imports() -> None:
    """Plotly would use a module that another thread has imported only in part."""
    with _IMPORTING:
        pass


def _warm_up() -> None:
    with _IMPORTING:
        for module in pkgutil.iter_modules(figures.__path__, f"{figures.__name__}."):
            importlib.import_module(module.name)
        for name in _IMPORTED_ON_USE:
            importlib.import_module(name)
        inspect.stack()  # which Streamlit's first element calls, and which is slow only once
        unchecked.as_json(style.zoomed(None).add_scatter().add_heatmap())  # Plotly imports on use
        # The modules' objects stay for good, so the collector need not visit them again.
        gc.freeze()
    with contextlib.suppress(TrackerError):  # which the page will show
        live.feed().runs()
