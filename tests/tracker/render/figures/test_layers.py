"""How parameters fold into the rows of the map, and what its cells become."""

import numpy as np

from tracker.analysis.assessment import Whole
from tracker.render.figures import chart_data, style
from tracker.render.figures.layer_map import layer_map
from tracker.render.figures.layers import MAX_ROWS, ModelTree
from tracker.store.layer_norms import Cells
from tracker.store.layer_reader import Measure


def tree(names, models=("Net",)):
    return ModelTree(
        Whole(0, m, name, None, [0], [0], True, None) for m in models for name in names
    )


def labels(layers):
    return [layer.label for layer in layers]


def test_a_deep_model_folds_into_its_blocks_in_order_also_from_interleaved_stages():
    parts = ("attn.q.weight", "attn.q.bias", "attn.k.weight", "mlp.up.weight", "scale")
    blocks = [
        f"model.layers.{n}.{part}" for n in (*range(0, 12, 2), *range(1, 12, 2)) for part in parts
    ]
    model = tree(["model.embed.weight", *blocks, "model.norm.weight", "head.weight"])
    layers = model.layers("")
    assert labels(layers) == [
        "model.embed",
        *(f"model.layers.{n}" for n in range(12)),
        "model.norm",
        "head",
    ]
    assert layers[-1].params["parameter"] == "head.weight"
    inner = model.layers(layers[2].params["module"])
    assert labels(inner) == ["attn.q", "attn.k", "mlp.up", "scale"]
    assert {name for layer in inner for *_, name in layer.keys} == {
        f"model.layers.1.{p}" for p in parts
    }


def test_too_many_rows_become_ranges_that_open():
    model = tree([f"experts.{n}" for n in range(3000)])
    layers = model.layers("")
    assert len(layers) <= MAX_ROWS and sum(len(layer.keys) for layer in layers) == 3000
    assert layers[1].label == "experts.32 to experts.63"
    assert labels(model.layers("", layers[1].params["part"])) == [
        f"experts.{n}" for n in range(32, 64)
    ]


def test_models_with_the_same_names_stay_apart():
    model = tree(["fc.weight"], models=("Actor", "Critic"))
    assert labels(model.layers("")) == ["Actor.fc", "Critic.fc"]
    assert model.find("fc.weight") == "Actor.fc.weight" and model.find("fc") is None


def test_a_value_of_every_few_steps_reaches_to_the_next_but_not_over_a_long_gap():
    steps, high = np.arange(200)[None], np.full((1, 200), np.nan)
    high[0, [8, 16, 24, 32, 160]] = 0.25
    cells = Cells(0, 1, high, steps, high, steps, np.full((1, 200), -1), high == 0, error=0.09)
    layers = tree(["=cmd"]).layers("")
    figure = layer_map(style.zoomed(None), cells, layers, Measure.RATIO, False, None)
    assert figure.data[0].x == (7.5, 15.5, 23.5, 31.5, 32.5, 159.5, 160.5)
    assert list(figure.data[0].text[0]) == [0.25, 0.25, 0.25, 0.25, None, 0.25]
    assert "± 9%" in figure.data[0].hovertemplate
    assert chart_data.csv_of(figure).decode().splitlines()[1] == """"'=cmd",8,8,8,0.25,0.09"""
