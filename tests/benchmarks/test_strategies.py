from dataclasses import replace

import pytest
from click.testing import CliRunner

from benchmarks import strategies
from benchmarks.workspace import ROOT
from tests.frameworks.comparison import Job
from tests.frameworks.comparisons import CASES, pytorch

DDP = pytorch.case("ddp", "DDP", pytorch.UNWRAPPED)
MISJUDGED = replace(
    DDP, name="misjudged", strategy="Other", faults=(replace(pytorch.UNWRAPPED, step=2),)
)
BROKEN = replace(DDP, name="broken", strategy="Broken", candidate=Job("absent.py"))
TOP = ["Before.", "", strategies.HEADER, "|---|"]
START, FAULT = "| PyTorch | DDP | 2 | `match` |", pytorch.UNWRAPPED.what


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(strategies, "CASES", (DDP, MISJUDGED, BROKEN))
    page = tmp_path / "compare.md"
    page.write_text("\n".join([*TOP, "| PyTorch | Gone |", "", "After."]))

    def run(*names):
        options = ["--cache", tmp_path / "cache", "--page", page]
        result = CliRunner().invoke(strategies.main, [*names, *options], catch_exceptions=False)
        lines = page.read_text().splitlines()
        assert (lines[:4], lines[-2:]) == (TOP, ["", "After."])
        return result.exit_code, lines[4:-2]

    return run


def test_it_goes_on_from_kept_runs_and_states_what_went_wrong(benchmark, tmp_path):
    right = f"{START} {FAULT} | `diverged` | `unreduced_gradients` at step 1 |"
    assert benchmark("pytorch-ddp") == (0, [right])
    kept = set(tmp_path.glob("cache/*/*"))

    code, (first, misjudged, broken) = benchmark("pytorch")

    assert len(kept) == 3 and set(tmp_path.glob("cache/*/*")) == kept
    assert (code, first) == (1, right)
    assert misjudged.endswith("**`unreduced_gradients` at step 1, which is not the fault** |")
    assert broken.count("**could not run**") == 2


def test_a_name_of_no_case_changes_nothing(benchmark):
    assert benchmark("horovod") == (2, ["| PyTorch | Gone |"])


def test_each_case_has_its_own_place_in_the_manual():
    assert strategies.HEADER in (ROOT / "docs" / "compare.md").read_text().splitlines()
    assert len({(case.framework, case.strategy) for case in CASES}) == len(CASES)
    assert all(case.faults for case in CASES)
