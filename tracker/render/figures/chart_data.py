"""The table behind a chart, as a CSV file."""

import base64
import html
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pyarrow as pa
import pyarrow.csv

from tracker.analysis import phrases
from tracker.render.figures.curves import STEP, Line
from tracker.store import Store
from tracker.store.connection import utf8
from tracker.store.formats import as_text, write_csv
from tracker.store.points import points
from tracker.store.series import Series

MAX_POINTS = 5_000_000
_MAX_FILE_NAME = 60
_BLANK = repeat(None)
_FETCH = "_fetch_table"  # a Plotly figure takes attributes that start with `_`

Table = Sequence[tuple[str, pd.Series]]  # its columns, whose titles may repeat


def attach(figure: go.Figure, fetch: Callable[[], Table]) -> None:
    """For a figure that draws less than it is of. `fetch` is called only for a download."""
    setattr(figure, _FETCH, fetch)


def is_complete(figure: go.Figure) -> bool:
    """Whether the file has more than what is drawn."""
    return hasattr(figure, _FETCH)


def file_stem(title: str) -> str:
    return re.sub(r"[^\w@-]+", "_", title)[:_MAX_FILE_NAME].strip("_-") or "chart"


def csv_name(title: str, figure: go.Figure) -> str:
    return f"{file_stem(title)}{'' if is_complete(figure) else '-as-drawn'}.csv"


def attach_points(
    figure: go.Figure,
    store: Store,
    series: Sequence[Series],
    ranks: list[int] | None,
    names: Mapping[str, str],
    x_title: str,
    lines: Sequence[Line],
) -> None:
    """Every value of these `lines`, unless they have too many. `names` are by run id."""

    def fetch() -> Table:
        rows = points(store, series, ranks)

        def each(text_of: Callable[[Series], str]) -> pd.Series:
            texts = pd.Categorical([utf8(text_of(one)).decode() for one in series])
            return pd.Series(texts.take(rows["series"].to_numpy()))

        table = [
            ("run", each(lambda one: names[one.scope.run_id])),
            ("run_id", each(lambda one: one.scope.run_id)),
            ("key", each(lambda one: one.quantity.key)),
            ("model", rows["model"].astype("category")),
            *((name, rows[name]) for name in ("attempt", "redone", "rank", "step")),
        ]
        if x_title != STEP or series[0].scope.x_key:
            x_column = f"{x_title} (x)" if x_title in [*dict(table), "value"] else x_title
            table.append((x_column, rows["x"].astype("Float64")))
        return [*table, ("value", rows["value"])]

    if series and sum(line.curve.buckets["count"].to_numpy().sum() for line in lines) <= MAX_POINTS:
        attach(figure, fetch)


def csv_of(figure: go.Figure) -> bytes:
    """With the mark that tells a spreadsheet that it is UTF-8."""
    text = io.StringIO()
    if not is_complete(figure):
        write_csv(("line", "x", "y", "z", "text"), _drawn(figure), text)
        return text.getvalue().encode("utf-8-sig")
    titles, columns = zip(*getattr(figure, _FETCH)(), strict=True)
    write_csv([phrases.printable(title) for title in titles], (), text, ending="\n")
    file = io.BytesIO()
    file.write(text.getvalue().encode("utf-8-sig"))
    table = pa.table(list(map(_column, columns)), names=list(map(str, range(len(columns)))))
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    return file.getvalue()


def _column(values: pd.Series) -> pa.Array:
    if values.dtype == np.float64:
        return pa.array(values.to_numpy())  # from a Series, NaN would become an empty cell
    if pd.api.types.is_numeric_dtype(values):
        return pa.array(values)
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return pa.array(map(_cell, values), pa.string())
    texts = pa.array(map(_cell, values.cat.categories), pa.string())
    return texts.take(values.cat.codes.to_numpy())


def _cell(value: Any) -> bytes | None:
    if isinstance(value, str):
        return utf8(as_text(value))
    return None if value is None else utf8(json.dumps(value, ensure_ascii=False, default=str))


def _drawn(figure: go.Figure) -> Iterator[list[Any]]:
    """The points of lines and bars, and the cells of maps, under the labels of the axes."""
    across, up = (_labeller(axis) for axis in (figure.layout.xaxis, figure.layout.yaxis))
    for trace in figure.data:
        name = html.unescape(trace.name or "")
        xs, ys = _listed(trace, "x", "labels"), _listed(trace, "y", "values")
        zs, texts = _listed(trace, "z"), _listed(trace, "text")
        if zs and isinstance(zs[0], list):
            said = texts if texts and isinstance(texts[0], list) else repeat(_BLANK)
            for y, row, own in zip(ys or count(), zs, said, strict=False):
                cells = zip(xs or count(), row, own, strict=False)
                yield from ([name, across(x), up(y), z, _shown(text)] for x, z, text in cells)
        elif xs or ys:
            found = zip(xs or count(), ys or _BLANK, zs or _BLANK, texts or _BLANK, strict=False)
            for x, y, z, text in found:
                if x is not None:
                    yield [name, across(x), up(y), z, _shown(text)]


def _listed(trace: Any, *names: str) -> list[Any]:
    """The first of these arrays that the trace has."""
    values = next((trace[name] for name in names if name in trace), None)
    if isinstance(values, dict):  # as a logged figure holds an array of numbers
        shape = [int(size) for size in str(values.get("shape", -1)).split(",")]
        values = np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).reshape(shape)
    listed = np.asarray(values, dtype=object).tolist()
    return listed if isinstance(listed, list) else []


def _labeller(axis: Any) -> Callable[[Any], Any]:
    labels = dict(zip(_listed(axis, "tickvals"), _listed(axis, "ticktext"), strict=False))
    return lambda value: _shown(labels.get(value, value))


def _shown(value: Any) -> Any:
    """Plotly reads text as HTML."""
    return html.unescape(value.replace("<br>", " ")) if isinstance(value, str) else value
