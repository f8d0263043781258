import math
from array import array

import pytest

from tests.support.writing import WrittenRun
from tracker.monitor import Monitor
from tracker.runners.probe.events import (
    LoadedEvent,
    ParameterRow,
    ParametersEvent,
    ResumedEvent,
    SavedTensor,
    StepEvent,
)
from tracker.runners.probe.log import pack


@pytest.mark.parametrize(
    ("saved", "used", "lost"),
    [(512.0, 512.0, []), (512.0, 65536.0, [["scale"]]), (math.nan, math.nan, [])],
)
def test_a_resume_must_go_on_with_the_saved_loss_scale(data, saved, used, lost):
    run = WrittenRun(data, ranks=1)
    (log,) = run.ranks
    row = ParameterRow(model="Net", name="weight", shape=[2, 2], dtype="float32", optimizer=0)
    log.write(ParametersEvent(rows=[row]))
    tensors = [SavedTensor("weight", [2, 2], "float32", f"{7:016x}")]
    log.write(LoadedEvent(path="/out/last.pt", step=0, tensors=tensors, scales=[saved]))
    log.write(ResumedEvent(step=1, optimizer=0, digests=pack(array("Q", [7])), states=1))
    log.write(StepEvent(step=1, scale=used))
    findings = Monitor(run.end().folder).poll().findings
    assert [finding.evidence["not_restored"] for finding in findings] == lost
