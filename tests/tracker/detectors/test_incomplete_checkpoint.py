import pytest

from tests.support.writing import NAMES, WrittenRun
from tracker.monitor import Monitor
from tracker.runners.probe.events import SavedEvent, SavedTensor

PLACEHOLDERS = [SavedTensor(name, [0], "float32", "0" * 16) for name in NAMES]


@pytest.mark.parametrize(
    ("path", "fields", "reasons"),
    [
        ("/out/model.pt", {"tensors": PLACEHOLDERS}, ["placeholders"]),
        ("/out/zero_pp_rank_0_mp_rank_00_model_states.pt", {"tensors": PLACEHOLDERS}, []),
        ("/out/model.pt", {"tensors": []}, ["empty"]),
        ("/out/model.pt", {"tensors": [], "unread": True}, []),
        ("/out/model.pt", {}, []),
        ("/out/scaler.pt", {"tensors": []}, []),
    ],
)
def test_a_save_without_values_is_a_fault_unless_they_may_be_elsewhere(data, path, fields, reasons):
    run = WrittenRun(data).step(3)
    run.ranks[0].write(SavedEvent(path=path, step=3, **fields))
    findings = Monitor(run.step().end().folder).poll().findings
    assert [finding.evidence["reason"] for finding in findings] == reasons
