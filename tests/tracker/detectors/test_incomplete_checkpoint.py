import re
from pathlib import Path

import pytest

from tests.support.writing import NAMES, WrittenRun, digests_at
from tracker.monitor import Monitor
from tracker.runners.probe.events import RenamedEvent, SavedEvent, SavedTensor

JOB = Path(__file__).with_name("jobs") / "saves.py"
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


def test_a_file_is_named_by_its_last_path_though_its_first_is_used_again(data):
    run = WrittenRun(data).step(3)
    for names, tensors in ((["next.pt", "model.pt"], PLACEHOLDERS), (["other.pt"], [])):
        run.ranks[0].write(SavedEvent(path="draft", step=3, tensors=tensors))
        for name in names:
            run.ranks[0].write(RenamedEvent(path="draft", step=3, to=name))
    (finding,) = Monitor(run.step().end().folder).poll().findings
    assert finding.evidence["path"] == "model.pt"


def test_a_later_save_that_holds_the_parameters_resolves_it(data):
    run = WrittenRun(data).step(3)
    run.ranks[0].write(SavedEvent(path="early.pt", step=3, tensors=[]))
    digests = zip(NAMES, digests_at(4, len(NAMES)), strict=True)
    whole = [SavedTensor(name, [4], "float32", f"{digest:016x}") for name, digest in digests]
    run.step().ranks[0].write(SavedEvent(path="late.pt", step=4, tensors=whole))
    (finding,) = Monitor(run.step().end().folder).poll().findings
    assert (finding.evidence["path"], finding.resolved) == ("early.pt", True)
    assert not finding.is_alarm


def test_every_save_that_lacks_them_is_listed(data):
    run = WrittenRun(data).step(2)
    for step in (3, 4):
        run.step().ranks[0].write(SavedEvent(path=f"{step}.pt", step=step, tensors=[]))
    (finding,) = Monitor(run.step().end().folder).poll().findings
    assert finding.evidence["saves"] == [[3, "3.pt"], [4, "4.pt"]]


def alarms(record, job, ranks):
    return [one for one in record(JOB, job, ranks=ranks).alarms if one.kind != "straggler"]


@pytest.mark.parametrize(
    ("job", "ranks", "reason", "layers"),
    [
        ("shards_saved_to_one_path", 2, "overwritten", {"up", "down"}),
        ("one_shard_saved_in_half", 2, "shard", {"stem", "norm", "head"}),
        ("experts_of_one_rank_saved", 2, "shard", {"expert"}),
        ("filter_matches_nothing", 0, "empty", {"stem", "norm", "head"}),
        ("renamed_without_the_head", 0, "parameters", {"head"}),
        ("large_parameters_left_partitioned", 0, "placeholders", {"stem", "head"}),
    ],
)
def test_a_real_save_of_a_part_is_found(record, snapshot, job, ranks, reason, layers):
    (found,) = alarms(record, job, ranks)
    assert (found.kind, found.step) == ("incomplete_checkpoint", 8)
    assert found.evidence["reason"] == reason
    assert {name.split(".")[0] for name in found.parameters} == layers
    assert re.sub(r"\S*/", "", f"{found.summary}\n{found.advice}") == snapshot


@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        *(("replicas_saved_to_one_path", 2), ("every_shard_saved_in_half", 2)),
        *(("shards_saved_by_threads", 2), ("earlier_best_with_a_frozen_base", 0)),
        ("encoder_exported_later", 0),
    ],
)
def test_a_real_save_that_only_looks_partial_raises_no_alarm(record, job, ranks):
    assert [one.summary for one in alarms(record, job, ranks)] == []
