"""W&B's ready-made charts, as in `wandb.plot.line`. `split_table` does nothing."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tracker.api.figures import Chart
from tracker.api.table import Table
from tracker.runners.probe.instruments.script.values import number

_MAX_CURVE_POINTS = 2_000


def line(
    table: Table, x: str, y: str, stroke: Any = None, title: str = "", split_table: bool = False
) -> Chart:
    return _chart(table, _lines(table, x, y, stroke), title, x, y)


def scatter(table: Table, x: str, y: str, title: str = "", split_table: bool = False) -> Chart:
    points = {"mode": "markers", "x": _column(table, x), "y": _column(table, y)}
    return _chart(table, [points], title, x, y)


def bar(table: Table, label: str, value: str, title: str = "", split_table: bool = False) -> Chart:
    bars = {"type": "bar", "x": _column(table, label), "y": _column(table, value)}
    return _chart(table, [bars], title, label, value, x_type="category")


def histogram(table: Table, value: str, title: str = "", split_table: bool = False) -> Chart:
    return _chart(table, [{"type": "histogram", "x": _column(table, value)}], title, value, "count")


def line_series(
    xs: Any, ys: Any, keys: Any = None, title: str = "", xname: str = "x", split_table: bool = False
) -> Chart:
    xs, ys = _listed(xs), _listed(ys)
    xs = xs if xs and isinstance(xs[0], list) else [xs] * len(ys)
    keys = [f"line_{index}" for index in range(len(ys))] if keys is None else list(keys)
    if not len(xs) == len(ys) == len(keys):
        raise ValueError(f"{len(ys)} series of y have {len(xs)} of x and {len(keys)} keys")
    rows = [[x, key, y] for key, *series in zip(keys, xs, ys) for x, y in zip(*series)]
    table = Table(["step", "lineKey", "lineVal"], rows)
    return _chart(table, _lines(table, "step", "lineVal", "lineKey"), title, xname, "")


def confusion_matrix(
    probs: Any = None,
    y_true: Any = None,
    preds: Any = None,
    class_names: Any = None,
    title: str = "Confusion Matrix Curve",
    split_table: bool = False,
) -> Chart:
    if (probs is None) == (preds is None):
        raise ValueError("give either `probs` or `preds`")
    actual = _listed(y_true)
    predicted = _listed(preds) if probs is None else [p.index(max(p)) for p in _listed(probs)]
    if len(actual) != len(predicted):
        raise ValueError(f"there are {len(predicted)} predictions for {len(actual)} labels")
    classes = sorted({*actual, *predicted})
    if class_names is None:
        names = list(map(str, classes))
    elif {*classes} <= {*range(len(class_names))}:
        classes, names = list(range(len(class_names))), list(map(str, _listed(class_names)))
    else:
        raise ValueError(f"not every label is the number of one of {len(class_names)} classes")
    pairs = Counter(zip(actual, predicted))
    counts = [[pairs[true, guess] for guess in classes] for true in classes]
    rows = [[true, *cell] for true, row in zip(names, counts) for cell in zip(names, row)]
    cells = {"type": "heatmap", "x": names, "y": names, "z": counts, "texttemplate": "%{z}"}
    cells["colorscale"] = [[0, "rgba(43,131,198,0.05)"], [1, "rgba(43,131,198,0.85)"]]
    table = Table(["Actual", "Predicted", "nPredictions"], rows)
    return _chart(table, [cells], title, "Predicted", "Actual", "category", "category")


def pr_curve(
    y_true: Any = None,
    y_probas: Any = None,
    labels: Any = None,
    classes_to_plot: Any = None,
    interp_size: int = 21,
    title: str = "Precision-Recall Curve",
    split_table: bool = False,
) -> Chart:
    """At evenly spaced recalls, the best precision of any threshold that reaches that recall."""
    rows = []
    for name, counts in _by_class(y_true, y_probas, labels, classes_to_plot):
        points = [(hits / counts[-1][0], hits / (hits + false)) for hits, false in counts[1:]]
        for index in range(interp_size):
            recall = index / max(interp_size - 1, 1)
            reaching = (precision for reached, precision in points if reached >= recall)
            rows.append([name, max(reaching) if recall else 1.0, recall])
    table = Table(["class", "precision", "recall"], rows)
    lines = _lines(table, "recall", "precision", "class")
    return _chart(table, lines, title, "Recall", "Precision")


def roc_curve(
    y_true: Any,
    y_probas: Any = None,
    labels: Any = None,
    classes_to_plot: Any = None,
    title: str = "ROC Curve",
    split_table: bool = False,
) -> Chart:
    rows = []
    for name, counts in _by_class(y_true, y_probas, labels, classes_to_plot):
        kept = [*counts[: -1 : len(counts) // _MAX_CURVE_POINTS + 1], counts[-1]]
        positives, negatives = counts[-1]
        rows += [[name, false / (negatives or 1), hits / positives] for hits, false in kept]
    table = Table(["class", "fpr", "tpr"], rows)
    lines = _lines(table, "fpr", "tpr", "class")
    return _chart(table, lines, title, "False positive rate", "True positive rate")


def _by_class(
    y_true: Any, y_probas: Any, labels: Any, wanted: Any
) -> Iterator[tuple[Any, list[tuple[int, int]]]]:
    """Each class's name, and its true and false positives as the threshold falls."""
    actual, scores = _listed(y_true), _listed(y_probas)
    if len(actual) != len(scores):
        raise ValueError(f"there are {len(scores)} rows of probabilities for {len(actual)} labels")
    classes = sorted(set(actual))
    # Labels that number the columns keep theirs, even if a class is missing from this batch.
    are_numbers = bool(scores) and {*classes} <= {*range(len(scores[0]))}
    for position, label in enumerate(classes):
        if wanted is not None and label not in _listed(wanted):
            continue
        column = int(label) if are_numbers else position
        ranked = sorted(zip((row[column] for row in scores), actual), reverse=True)
        counts = [(0, 0)]
        for _, tied in itertools.groupby(ranked, key=lambda pair: pair[0]):
            are_hits = [true == label for _, true in tied]
            hits, false = counts[-1]
            counts.append((hits + sum(are_hits), false + are_hits.count(False)))
        yield (labels[label] if labels is not None and isinstance(label, int) else label), counts


def _listed(values: Any) -> Any:
    """Arrays and tensors as lists, at any depth."""
    if hasattr(values, "tolist"):
        return values.tolist()
    is_many = hasattr(values, "__iter__") and not isinstance(values, (str, bytes))
    return list(map(_listed, values)) if is_many else values


def _column(table: Table, name: Any) -> list[Any]:
    def point(value: Any) -> Any:
        found = None if isinstance(value, str) else number(value)
        return str(value) if found is None and value is not None else found

    return list(map(point, table.get_column(name)))


def _lines(table: Table, x: str, y: str, by: Any) -> list[dict[str, Any]]:
    lines: dict[Any, dict[str, Any]] = {}
    names = itertools.repeat(y) if by is None else _column(table, by)
    for name, at, value in zip(names, _column(table, x), _column(table, y)):
        own = lines.setdefault(name, {"mode": "lines", "name": str(name), "x": [], "y": []})
        own["x"].append(at)
        own["y"].append(value)
    return list(lines.values())


def _chart(
    table: Table,
    traces: list[dict[str, Any]],
    title: str,
    x: str,
    y: str,
    x_type: str = "-",
    y_type: str = "-",
) -> Chart:
    layout: dict[str, dict[str, Any]] = {
        "title": {"text": str(title or "")},
        "xaxis": {"title": {"text": str(x)}, "type": x_type},
        "yaxis": {"title": {"text": str(y)}, "type": y_type},
    }
    if y_type == "category":  # the first class at the top
        layout["yaxis"]["autorange"] = "reversed"
    return Chart({"data": traces, "layout": layout}, table)
