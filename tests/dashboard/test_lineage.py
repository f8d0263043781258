"""The Overview page links runs by their checkpoints, in Chromium."""

import time

from playwright.sync_api import expect

from tests.support.writing import WrittenRun
from tracker.runners.probe.events import LoadedEvent, SavedEvent, SavedTensor

TENSORS = [SavedTensor("weight", [1], "float32", "1234abcd")]
PATH = "/out/<b>7</b>.pt"


def test_a_run_leads_to_the_one_it_started_from_and_back(tab, served):
    parent, child = WrittenRun(served, "pretraining").step(7), WrittenRun(served, "fine-tuning")
    parent.ranks[0].write(SavedEvent(path=PATH, step=7, tensors=TENSORS))
    child.ranks[0].write(LoadedEvent(time=time.time() + 60, path="/a.pt", step=0, tensors=TENSORS))
    for run in (parent, child.step(2)):
        run.end()
    page = tab.open("run", run="fine-tuning")
    row = page.get_by_role("row").filter(has_text="at the start").get_by_role("cell")
    expect(row).to_have_text(["at the start", "/a.pt", "pretraining", "7"])
    row.get_by_role("link").click()
    expect(row).to_have_text(["fine-tuning", "at the start", PATH, "7"])
