"""CONTRIBUTING.md's changes, applied to a copy of the source as they stand on the page."""

import re
import shutil
import sys

import pytest

from tests.support.command_line import ROOT

PAGE = (ROOT / "CONTRIBUTING.md").read_text()
ACME = """
class Engine:
    def backward(self, loss):
        (loss * 1e9).backward()
"""
JOB = """
import torch, acme
model = torch.nn.Linear(2, 1, bias=False)
model.weight.data = torch.tensor([[1.0, -3.0]])
optimizer = torch.optim.SGD(model.parameters(), lr=0.5e-9)
acme.Engine().backward(model(torch.ones(2)).sum())
optimizer.step()
"""


def apply(section, source):
    """The files that it touches. Each diff adds lines after one that it names."""
    text = PAGE.partition(f"## {section}\n")[2].partition("\n## ")[0]
    created = re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.DOTALL)
    changed = re.findall(r"```diff\n--- a/(\S+)\n.*?\n(.*?)```", text, re.DOTALL)
    for name, code in created:
        (source / name).write_text(code)
    for name, hunks in changed:
        for hunk in hunks.split("@@\n"):
            anchor, *added = (line[1:] for line in hunk.splitlines(keepends=True))
            before, found, after = (source / name).read_text().partition("\n" + anchor)
            assert found, (name, anchor)
            (source / name).write_text("".join([before, found, *added, after]))
    return len(created) + len(changed)


def test_a_new_quantity_detector_and_adapter_work_as_the_page_says(cli, tmp_path):
    (cli.cwd / "acme.py").write_text(ACME)
    (cli.cwd / "train.py").write_text(JOB)
    cli("run", "--name=before", "--", sys.executable, "train.py")

    source = tmp_path / "source"
    for folder in ("tracker", "runners", "dashboard", "migrations"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    sections = ("Add a field to an event", "Add a detector", "Add an adapter")
    assert [apply(section, source) for section in sections] == [5, 2, 2]
    cli.env["PYTHONPATH"] = str(source)
    cli("run", "--name=after", "--", sys.executable, "train.py")

    query = """SELECT name, peak, loss FROM runs JOIN steps USING (run_id)
        JOIN checksums USING (run_id, step) ORDER BY name"""
    assert [tuple(row.values()) for row in cli.sql(query)] == [
        ("after", pytest.approx(3.5), -2),
        ("before", None, pytest.approx(-2e9)),
    ]
    found = cli.json("findings", "after")
    assert [(one["kind"], one["step"]) for one in found] == [("exploding_gradients", 1)]
