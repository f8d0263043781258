"""Which colour a run gets, and that colours can be told apart."""

import itertools
import shutil

import numpy as np
import pytest

from tests.support.writing import WrittenRun
from tracker.render.figures import style
from tracker.render.figures.run_colours import RunColours
from tracker.store import Store

# On linear RGB, from Machado, Oliveira and Fernandes (2009).
VISION = {
    "usual": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
# The two matrices of the Oklab colour space, in which 0.02 is just noticeable.
_TO_CONES = np.array([[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]])
_TO_OKLAB = np.array([[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]])


@pytest.mark.parametrize("vision", VISION)
def test_any_two_colours_are_far_apart(vision):
    def seen(colour):
        rgb = np.array(list(bytes.fromhex(colour[1:]))) / 255
        linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
        return _TO_OKLAB @ np.cbrt(_TO_CONES @ np.clip(VISION[vision] @ linear, 0, 1))

    pairs = itertools.combinations(map(seen, style.PALETTE), 2)
    assert min(np.linalg.norm(a - b) for a, b in pairs) > 0.08


def test_lines_of_one_colour_get_different_dashes():
    assert len(set(style.line_styles(style.PALETTE * 5))) == 50


def colours_of(data):
    """As a dashboard that has just started gives them."""
    store, colours = Store(data), RunColours(data)
    store.sync()
    colours.assign(runs := store.runs())
    return {run.id: colours[run.id] for run in runs}


def test_ten_runs_of_a_project_differ_and_keep_their_colours_as_others_come_and_go(data):
    sweep = []
    for _ in range(10):
        sweep.append(WrittenRun(data, ranks=0, project="sweep").end())
        WrittenRun(data, ranks=0, project="other").end()
    before = colours_of(data)
    assert {before[run.id] for run in sweep} == set(style.PALETTE)

    shutil.rmtree(sweep[3].folder.path)
    freed = before.pop(sweep[3].id)
    new = WrittenRun(data, ranks=0, project="sweep").end()
    assert colours_of(data) == before | {new.id: freed}
    Store(data).rebuild()
    assert colours_of(data) == before | {new.id: freed}


@pytest.mark.parametrize("damage", [b"", b"[1]", b"\xff", b'{"a": "red;}"}', b'{"a": {}}'])
def test_a_damaged_file_of_colours_is_replaced(data, damage):
    WrittenRun(data, ranks=0, run_id="a").end()
    colours_of(data)
    (data.path / "store" / "colours.json").write_bytes(damage)
    assert colours_of(data) == {"a": style.PALETTE[0]}
