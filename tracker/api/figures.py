"""Plotly figures. What is safe to draw of one is decided where it is shown."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker.api.media import FileMedia, Image, is_picture
from tracker.api.table import Table
from tracker.runners.probe.events import MediaEvent
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.instruments.script.figures import figure_file


class Plotly(FileMedia):
    """From a Plotly figure, or a dict of its JSON. One of matplotlib becomes an image."""

    kind = "figure"

    def __init__(self, val: Any) -> None:
        super().__init__()
        with self._converting():
            if is_picture(val):
                image = Image(val)
                vars(self).update(vars(image), kind=image.kind)
            elif is_figure(val) or (isinstance(val, dict) and "data" in val):
                self.content = figure_file(json.loads(val.to_json()) if is_figure(val) else val)
            else:
                raise ValueError(f"a {type(val).__name__} is no figure")

    @classmethod
    def make_plot_media(cls, val: Any) -> Plotly:
        return cls(val)

    def _store(self, run_folder: Path) -> str:
        if self.kind != Plotly.kind:
            return super()._store(run_folder)
        return media_files.store(run_folder, self.content, media_files.FIGURE)


class Chart(Plotly):
    """What `plot` draws. Its numbers are logged too, as the table `<key>_table`."""

    def __init__(self, figure: dict[str, Any], table: Table) -> None:
        super().__init__(figure)
        self.table = table

    def events(self, key: str, step: int, run_folder: Path) -> Iterator[MediaEvent]:
        yield from super().events(key, step, run_folder)
        yield from self.table.events(f"{key}_table", step, run_folder)


def is_figure(value: Any) -> bool:
    return hasattr(type(value), "to_plotly_json") and hasattr(type(value), "add_trace")
