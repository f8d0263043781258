import difflib

import pytest

from tests.support.projects import Project
from tracker.runners.process import patches

OLD = "".join(f"line {n}\n" for n in range(40))


@pytest.mark.parametrize("new", ["", "one\n", OLD, f"a\n{OLD}b\n", OLD.replace("0\n", "0\nmore\n")])
def test_a_patch_is_that_of_difflib(new):
    for pair in ((OLD, new), (new, OLD)):
        expected = difflib.unified_diff(*map(patches.lines_of, pair), "a/f", "b/f")
        assert patches.unified("f", *pair).partition("\n")[2] == "".join(expected)


def test_past_the_limit_of_work_a_patch_is_longer_and_still_applies(tmp_path, monkeypatch):
    new = "".join(f"line {n if n % 2 else -n}\n" for n in range(40))
    shortest = patches.unified("f", OLD, new)
    monkeypatch.setattr(patches, "_MAX_STEPS", 200)
    patch = patches.unified("f", OLD, new)
    Project(tmp_path).commit({"f": OLD}).git("apply", input=patch)
    assert (tmp_path / "f").read_text() == new
    assert len(patch) > len(shortest)
