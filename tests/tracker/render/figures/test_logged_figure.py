import csv

import numpy as np
import plotly.express as px
import plotly.graph_objects as go
import pytest
from plotly.subplots import make_subplots

from tracker.render.figures.chart_data import csv_of
from tracker.render.figures.logged_figure import Undrawable, logged_figure


@pytest.fixture
def path(tmp_path):
    return tmp_path / "figure.json"


def test_ordinary_figures_keep_what_they_draw(path):
    figure = make_subplots(1, 2).add_trace(px.imshow(np.zeros((2, 2, 3), np.uint8)).data[0], 1, 1)
    figure.add_contour(contours={"type": "constraint", "operation": "<"}, row=1, col=2)
    figure.add_trace(go.Sankey(link={"source": [0], "target": [1], "value": [2]}))
    figure.add_scatter(name="a<br><b>", hovertemplate="%{y}<extra></extra>")
    path.write_text(figure.to_json())
    drawn, note = logged_figure(path)
    image, contour, sankey, scatter = drawn.data
    assert (image.source, note) == (figure.data[0].source, "")
    assert (contour.contours.operation, contour.xaxis, sankey.link.source) == ("<", "x2", (0,))
    assert drawn.layout.xaxis2.domain == figure.layout.xaxis2.domain
    assert (scatter.name, scatter.hovertemplate) == ("a<br>&lt;b>", "%{y}<extra></extra>")


@pytest.mark.parametrize(
    ("figure", "rows"),
    [
        (go.Scatter(x=np.array([1, 2]), y=np.array([3.5, 4.5])), [",1,3.5,", ",2,4.5,"]),
        (go.Heatmap(z=np.array([[5, 6]])), [",0,0,5", ",1,0,6"]),
    ],
)
def test_the_csv_of_a_figure_holds_its_numbers(path, figure, rows):
    path.write_text(go.Figure(figure).to_json())
    found = csv.DictReader(csv_of(logged_figure(path)[0]).decode("utf-8-sig").splitlines())
    assert [",".join(row[name] for name in ("line", "x", "y", "z")) for row in found] == rows


@pytest.mark.parametrize(
    "text", ["", "[]", '{"data": [1]}', '{"data": [], "layout": 1}', "[" * 9999]
)
def test_a_damaged_figure_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(Undrawable, match="damaged"):
        logged_figure(path)
