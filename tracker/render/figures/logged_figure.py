"""A Plotly figure that a script logged, which is drawn with no link, markup or request."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.render.figures import style

_MAX_BYTES = 20 << 20
# The rest are maps, which fetch tiles or outlines.
_TRACES = re.compile(
    r"bar|barpolar|box|candlestick|carpet|cone|contour|contourcarpet|funnel|funnelarea|heatmap"
    r"|histogram|histogram2d|histogram2dcontour|icicle|image|indicator|isosurface|mesh3d|ohlc"
    r"|parcats|parcoords|pie|quiver|sankey|scatter(3d|carpet|gl|polar|polargl|smith|ternary)?"
    r"|splom|streamtube|sunburst|surface|table|treemap|violin|volume|waterfall"
)
_LAYOUT = re.compile(
    r"(xaxis|yaxis|coloraxis|legend|polar|scene|smith|ternary)[0-9]*|annotations|shapes|title|grid"
    r"|(bar|box|violin|funnel|waterfall|scatter)(mode|gap|groupgap|norm)|\w*colorway|colorscale"
    r"|showlegend|hovermode|meta|uniformtext|hiddenlabels|autotypenumbers"
)
_LEFT_OUT = {"images": "layout images", "updatemenus": "buttons", "sliders": "sliders"}
_PIXELS = re.compile(r"data:image/(png|jpeg|webp);base64,[\w+/=]*")
_LINE_BREAK = re.compile(r"&lt;br ?/?>", re.IGNORECASE)
_HOVER_BOX = re.compile(r"&lt;(/?extra)>")


class Undrawable(Exception):
    pass


def logged_figure(path: Path) -> tuple[go.Figure, str]:
    """In the page's colours, with a note on what it leaves out."""
    if path.stat().st_size > _MAX_BYTES:
        raise Undrawable(f"The figure is over {phrases.size(_MAX_BYTES)}, and is not drawn.")
    try:
        return _safe(json.loads(path.read_bytes()))
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise Undrawable("The figure's file is damaged.") from error


def _safe(logged: dict[str, Any]) -> tuple[go.Figure, str]:
    given = logged.get("layout", {})
    traces = [one for one in logged["data"] if _TRACES.fullmatch(one.get("type", "scatter"))]
    left_out = [name for key, name in _LEFT_OUT.items() if given.get(key)]
    left_out += ["maps"] * (len(traces) < len(logged["data"]))
    left_out += ["animation frames"] * bool(logged.get("frames"))
    own = {key: value for key, value in given.items() if _LAYOUT.fullmatch(key)}
    figure = go.Figure({"data": _as_text(traces), "layout": _as_text(own)}, skip_invalid=True)

    layout, ours = figure.layout, style.blank().layout
    axis = {name: ours.xaxis[name] for name in ("gridcolor", "zeroline", "automargin")}
    clear = {"bgcolor": ours.paper_bgcolor}
    defaults = {"xaxis": axis, "yaxis": axis, "polar": clear, "colorway": style.PALETTE}
    cells = {"fill": {"color": ours.paper_bgcolor}, "line": {"color": axis["gridcolor"]}}
    layout.template = {"layout": defaults, "data": {"table": [{"cells": cells, "header": cells}]}}
    layout.update({name: ours[name] for name in ("paper_bgcolor", "plot_bgcolor", "font")})
    layout.update(hoverlabel=ours.hoverlabel, uirevision="kept", margin=ours.margin, margin_t=44)
    height = given.get("height")
    layout.height = min(max(height, 200), 1200) if isinstance(height, int) else 380
    return figure, f"Not drawn: {', '.join(left_out)}." if left_out else ""


def _as_text(value: Any, name: str = "") -> Any:
    """Plotly reads tags in nearly any string, and joins strings first. So no `<` is left."""
    if isinstance(value, list):
        return [_as_text(item, name) for item in value]
    if isinstance(value, dict) and "bdata" in value:
        return _unpacked(value)
    if isinstance(value, dict):
        return {
            _as_text(key): _as_text(item, key)
            for key, item in value.items()
            if key != "source" or not isinstance(item, str) or _PIXELS.fullmatch(item)
        }
    if not isinstance(value, str) or (name == "operation" and value in ("<", "<=")):
        return value
    text = _LINE_BREAK.sub("<br>", value.replace("<", "&lt;"))
    return _HOVER_BOX.sub(r"<\1>", text) if name == "hovertemplate" else text


def _unpacked(array: dict[str, Any]) -> Any:
    """Plotly packs arrays of numbers, and does not unpack them. The chart's CSV needs them."""
    kind, shape = array["dtype"].removesuffix("c"), str(array.get("shape", -1))
    if not re.fullmatch(r"[iuf][1248]", kind):
        raise ValueError(kind)
    numbers = np.frombuffer(base64.b64decode(array["bdata"]), f"<{kind}")
    return numbers.reshape([int(length) for length in shape.split(",")])
