"""Gets large traces into a figure and out as JSON, past Plotly's checks and copies.

Those visit every number several times, which takes longer than querying and drawing them.
"""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.io.json import to_json_plotly

Trace = dict[str, Any]  # as plotly.js takes it, with its `type`


def figure(layout: dict[str, Any]) -> go.Figure:
    """With a copy of a layout that has been checked. What is set later is checked as usual."""
    made = go.Figure(layout=layout, _validate=False)
    made._validate = made.layout._validate = True
    return made


def add(figure: go.Figure, traces: Sequence[Trace]) -> None:
    first = len(figure.data)
    figure.add_traces([{"type": trace["type"]} for trace in traces])
    for held, trace in zip(figure._data[first:], traces, strict=True):
        held.update(trace)


def as_json(figure: go.Figure) -> str:
    data = [{k: _packed(v) for k, v in trace.items() if k != "uid"} for trace in figure._data]
    return str(to_json_plotly({"data": data, "layout": figure._layout}))


def _packed(value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and value.dtype == np.float64 and value.size):
        return value
    shape = {"shape": ", ".join(map(str, value.shape))} if value.ndim > 1 else {}
    return {"dtype": "f8", "bdata": base64.b64encode(value.tobytes()).decode()} | shape
