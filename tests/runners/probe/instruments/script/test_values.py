import argparse
import collections
import dataclasses
import decimal
import enum
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tracker.runners.probe.instruments.script.values import number, plain, whole_number


@pytest.mark.parametrize(
    "value",
    [2, 2.0, np.float16(2), np.int8(2), np.array([[2.0]]), decimal.Decimal(2), torch.tensor([2])],
)
def test_every_kind_of_scalar_is_a_plain_number(value):
    assert number(value) == 2
    assert type(number(value)) in (int, float)


@pytest.mark.parametrize("value", ["2", np.str_("2"), b"2", None, 2j, np.ones(2), [2], object()])
def test_other_values_are_no_numbers(value):
    assert number(value) is None


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2**70, "3"])
def test_a_step_must_fit_the_store(value):
    assert whole_number(value) is None


def test_settings_of_any_shape_become_json():
    @dataclasses.dataclass(slots=True)
    class Optimizer:
        kind: type = torch.optim.SGD
        betas: tuple = (np.float32(0.5), 1)

    circle = []
    circle.append(circle)
    settings = argparse.Namespace(
        optimizer=Optimizer(),
        size=collections.namedtuple("Size", "width")(3),
        mode=enum.Enum("Mode", "FAST").FAST,
        where=Path("a/b"),
        dtype=torch.bfloat16,
        labels={(1, 2): {"b", "a"}},
        weights=torch.zeros(100, 100),
        circle=circle,
    )
    assert plain(settings) == {
        "optimizer": {"kind": "torch.optim.sgd.SGD", "betas": [0.5, 1]},
        "size": {"width": 3},
        "mode": "FAST",
        "where": "a/b",
        "dtype": "torch.bfloat16",
        "labels": {"(1, 2)": ["a", "b"]},
        "weights": "<Tensor of shape (100, 100)>",
        "circle": ["..."],
    }


ATOMS = st.none() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()


@given(st.recursive(ATOMS, lambda inner: st.lists(inner) | st.dictionaries(ATOMS, inner)))
def test_any_setting_can_be_written(value):
    text = json.dumps(plain(value))
    assert json.dumps(json.loads(text)) == text
