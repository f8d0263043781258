"""What a logged value that is no number stands for."""

from __future__ import annotations

from typing import Any

from tracker.api.figures import Plotly, is_figure
from tracker.api.media import Histogram, Image, Media, Text, is_picture
from tracker.api.table import Table
from tracker.runners.probe.instruments.script.tables import is_dataframe


def as_media(value: Any) -> Media | None:
    if isinstance(value, Media):
        return value
    if isinstance(value, str):
        return Text(value)
    if is_dataframe(value):
        return Table(dataframe=value)
    if is_figure(value):
        return Plotly(value)
    if is_picture(value):
        return Image(value)
    if isinstance(value, (list, tuple)) or hasattr(value, "__array__"):
        return Histogram(value)
    return None
