import shutil

from benchmarks.results import Row, rewrite
from benchmarks.workspace import ROOT


def test_a_row_replaces_its_own_line_and_a_miss_is_stated(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(ROOT / "docs" / "performance.md", page)
    before = page.read_text().splitlines()
    rewrite(page, [Row("One", "1 s", "", "≤ 2 s", True), Row("Two", "1 s", "", "≤ 2 s", True)], "x")
    rewrite(page, [Row("One", "3 s", "4 s", "≤ 2 s", False)], "an abacus")
    after = page.read_text().splitlines()
    assert [line for line in after if line not in before] == [
        "Measured on an abacus.",
        "| One | 3 s | 4 s | ≤ 2 s | **missed** |",
        "| Two | 1 s |  | ≤ 2 s | met |",
    ]
    assert len(after) == len(before) + 2
