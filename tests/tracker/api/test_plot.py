import json

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from sklearn import metrics

from tracker import Plotly, Table, plot

RANDOM = np.random.default_rng(0)
LABELS, SCORES = RANDOM.integers(0, 3, 200), RANDOM.random((200, 3)).round(1)


def traces(chart):
    return json.loads(chart.content)["data"]


def test_the_curves_and_the_matrix_agree_with_scikit_learn():
    roc = traces(plot.roc_curve(torch.tensor(LABELS), SCORES, labels=["a", "b", "c"]))
    precise = traces(plot.pr_curve(LABELS, SCORES))
    assert [line["name"] for line in roc] == ["a", "b", "c"]
    for label in range(3):
        given = label == LABELS, SCORES[:, label]
        area = np.trapezoid(roc[label]["y"], roc[label]["x"])
        assert area == pytest.approx(metrics.roc_auc_score(*given))
        precision, recall, _ = metrics.precision_recall_curve(*given)
        best = [precision[recall >= at].max() for at in precise[label]["x"]]
        assert precise[label]["y"] == pytest.approx(best)
    (cells,) = traces(plot.confusion_matrix(SCORES, LABELS, class_names=["a", "b", "c"]))
    assert cells["z"] == metrics.confusion_matrix(LABELS, SCORES.argmax(1)).tolist()


def test_a_chart_logs_its_table_too(tmp_path):
    table = Table(["x", "y", "by"], [[0, torch.tensor(1.0), "a"], [1, np.nan, "a"], [0, 3, "b"]])
    chart = plot.line(table, "x", "y", stroke="by")
    assert [(line["name"], line["y"]) for line in traces(chart)] == [("a", [1, "NaN"]), ("b", [3])]
    logged = [(event.key, event.kind) for event in chart.events("k", 0, tmp_path)]
    assert logged == [("k", "figure"), ("k_table", "table")]
    series = traces(plot.line_series(range(2), np.array([[1, 2], [3, 4]]), keys=["p", "q"]))
    assert [(line["x"], line["y"]) for line in series] == [([0, 1], [1, 2]), ([0, 1], [3, 4])]


def test_a_figure_loses_its_secrets():
    figure = go.Figure(layout_title_text="hf_" + "aB3" * 12)
    figure.layout.meta = {"password": "hunter22", "accesstoken": "pk.9fK2xQ71mZp4", "lr": "0.1"}
    layout = json.loads(Plotly(figure).content)["layout"]
    assert layout["title"]["text"] == "***"
    assert layout["meta"] == {"password": "***", "accesstoken": "***", "lr": "0.1"}
