"""One look for every chart. Its colours hold on light and dark pages."""

import functools
import html
import json
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from typing import Any

import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.findings import Severity
from tracker.render.figures import unchecked

# For meanings, such as a fault: Okabe and Ito's colours.
BLUE, SKY, GREEN, GREY = "#2b83c6", "#56b4e9", "#009e73", "#8a919c"
ORANGE, RED, PINK = "#e69f00", "#d55e00", "#cc79a7"
# For runs and ranks: far apart also with each of the three kinds of colour blindness.
PALETTE = (
    *(BLUE, "#b97400", "#1cb377", "#ba2483", "#3ab9ff"),
    *("#caae0a", "#7033f3", "#ff85c4", "#89582b", "#8a8695"),
)
SEVERITY_COLOURS = {Severity.ERROR: RED, Severity.WARNING: ORANGE, Severity.INFO: GREY}
CONFIG = {
    "displayModeBar": False,
    "responsive": True,
    "doubleClick": "autosize",
    "showTips": False,
    "typesetMath": False,
}
ONSET = {
    "mode": "markers",
    "marker": {
        "symbol": "diamond",
        "size": 9,
        "color": "white",
        "line": {"color": "#1b1f26", "width": 1.5},
    },
}
_LEFT_PX, _LETTER_PX = 50, 5.8
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")


@functools.cache
def stylesheet() -> str:
    """`style.css`, then the sheets of single figures."""
    sheets = [file for file in resources.files(__package__).iterdir() if file.name.endswith(".css")]
    sheets.sort(key=lambda file: (file.name != "style.css", file.name))
    return "".join(file.read_text(encoding="utf-8") for file in sheets)


def plain(text: object, limit: int = 60) -> str:
    """Recorded text that Plotly, which reads some HTML, shows as it is."""
    shown = phrases.printable(str(text))
    if len(shown) > limit:
        shown = f"{shown[: limit // 2]}…{shown[-(limit // 2) :]}"
    return html.escape(shown, quote=False)


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def line_style(index: int) -> tuple[str, str]:
    """The colour and dash of a chart's nth line."""
    turn, position = divmod(index, len(PALETTE))
    return PALETTE[position], _DASHES[turn % len(_DASHES)]


def line_styles(colours: Iterable[str]) -> list[tuple[str, str]]:
    """The colour and dash of lines that are shown together. Dashes tell equal colours apart."""
    uses: Counter[str] = Counter()
    styles = []
    for colour in colours:
        styles.append((colour, _DASHES[uses[colour] % len(_DASHES)]))
        uses[colour] += 1
    return styles


def blank(height: int = 270, x_title: str = "", **layout: Any) -> go.Figure:
    """An empty chart. The style sheet gives its text the colour of the page's."""
    return unchecked.figure(_layout(height, x_title, json.dumps(layout)))


@functools.lru_cache
def _layout(height: int, x_title: str, more: str) -> dict[str, Any]:
    """Kept, since most charts have the same, and Plotly takes 10 ms to check one."""
    axis = {
        "gridcolor": faded(GREY, 0.18),
        "zeroline": False,
        "automargin": True,
        "exponentformat": "e",
        "ticks": "",
        "ticklabeloverflow": "allow",  # the margin makes room; hiding measures each label again
        "ticklabelstandoff": 4,
    }
    figure = go.Figure(
        layout={
            "template": "none",
            "height": height,
            "margin": {"l": 8, "r": 14, "t": 12, "b": 8},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "font": {"size": 12, "color": GREY, "family": "Source Sans, system-ui, sans-serif"},
            "hoverlabel": {"bgcolor": "#262b33", "bordercolor": "#262b33", "namelength": -1},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
            | {"tracegroupgap": 0, "font": {"size": 11}},
            "xaxis": axis
            | {
                "title": {"text": x_title, "standoff": 4, "font": {"size": 12}},
                "exponentformat": "SI",
                "minexponent": 4,
            },
            "yaxis": axis | {"fixedrange": True},
            # What the reader has set stays when a live chart is redrawn.
            "uirevision": "kept",
        }
    )
    return dict(figure.update_layout(**json.loads(more)).layout.to_plotly_json())


def zoomed(window: tuple[float, float] | None, x_title: str = "step", **layout: Any) -> go.Figure:
    """An empty chart that is zoomed to `window`."""
    zoom = {"range": window, "autorange": not window, "uirevision": str(window)}
    # Room for the usual labels and legend. Where they need more, Plotly draws the chart twice.
    margin = {"l": _LEFT_PX, "r": 28, "b": 46, "t": 48 if layout.get("showlegend", True) else 12}
    return blank(x_title=x_title, xaxis=zoom, margin=margin, **layout)


def ticks(labels: list[str]) -> dict[str, Any]:
    """For an axis on which 0, 1, 2 ... stand for these labels."""
    return {"tickvals": list(range(len(labels))), "ticktext": labels}


def room_for(labels: list[str]) -> int:
    """A left margin that such labels usually fit, so that Plotly need not draw the chart twice."""
    return max(_LEFT_PX, 10 + round(_LETTER_PX * max(map(len, labels), default=0)))


def legend_entry(figure: go.Figure, name: str, colour: str) -> None:
    """An entry in the legend for one of a map's colours."""
    marker = {"symbol": "square", "size": 12, "color": colour}
    figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=name)


def vertical_line(figure: go.Figure, x: float, label: str, colour: str, row: int = 0) -> None:
    """A labelled vertical line. Labels in different rows do not cover each other."""
    line = {"color": colour, "width": 1.5, "dash": "dash"}
    figure.add_shape(type="line", x0=x, x1=x, y0=0, y1=1, yref="paper", line=line)
    figure.add_annotation(
        x=x,
        y=1,
        yref="paper",
        yanchor="top",
        yshift=-19 * row,
        xanchor="right",
        text=label,
        showarrow=False,
        font={"size": 11},
        bgcolor=faded(colour, 0.22),
    )
