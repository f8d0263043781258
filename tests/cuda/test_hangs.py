import pytest

from tests.cuda.standin import site
from tests.support.waiting import causes
from tracker.runners.probe.events import CollectivesEvent, StallEvent, StepEvent

JOB = "data_parallel.py"
REDUCE, BACKWARD = site(JOB, "all_reduce(total,"), site(JOB, "loss.backward()")


def awaited(finding):
    wait = finding.evidence["awaited"]
    return wait["op"], wait["site"].rpartition("/")[2], wait["waiting"], wait["absent"]


@pytest.mark.parametrize(
    ("job", "op"),
    [
        (f"{JOB} long-kernel", "all_reduce"),
        (f"{JOB} --fsdp", "reduce_scatter"),
        ("groups.py none", "all_gather"),
        ("pipeline.py late", "send"),
    ],
)
def test_a_healthy_job_has_its_collectives_recorded_and_no_alarm(gpu, job, op):
    outcome = gpu.tracked(job, 2)
    assert outcome.alarms == []
    events = outcome.logs.ranked(CollectivesEvent)
    assert {rank for rank, event in events for call in event.entries if call.op == op} == {0, 1}
    assert not [gap for gap in outcome.run.coverage.not_checked if "torch" in gap.split(": ")[0]]


@pytest.mark.parametrize(
    ("job", "op", "place"),
    [
        (f"{JOB} no-reduce", "all_reduce", REDUCE),
        (f"{JOB} no-backward", "all_reduce", BACKWARD),
        (f"{JOB} no-backward --fsdp", "all_gather", BACKWARD),
        (f"{JOB} no-reduce-on-gpu --backend cpu:gloo,cuda:nccl", "all_reduce", REDUCE),
        (f"{JOB} no-reduce --backend cpu:gloo,cuda:nccl", "all_reduce", site(JOB, "ones(3)")),
    ],
)
def test_the_rank_that_does_not_come_is_named_with_the_collective(gpu, job, op, place):
    (hang,) = gpu.hung(job, timeout=6).alarms
    assert (hang.kind, hang.step, hang.ranks) == ("hang", 7, (1,))
    assert awaited(hang) == (op, place, [0], [1])


def test_a_skipped_collective_is_a_deadlock(gpu):
    hang = gpu.hung(f"{JOB} skips-reduce", 3).only("hang")
    assert (hang.step, hang.ranks, hang.evidence["proved"]) == (7, (1,), True)
    assert awaited(hang) == ("all_reduce", REDUCE, [0, 2], [1])


@pytest.mark.parametrize("fault", ["order", "order-in-c++"])
def test_groups_entered_in_opposite_order_are_a_deadlock(gpu, fault):
    (hang,) = gpu.hung(f"groups.py {fault}").alarms
    assert (hang.step, hang.ranks) == (7, (0, 1))
    assert (hang.evidence["opposite_order"], hang.evidence["proved"]) == (["1", "2"], True)


def test_sizes_that_differ_are_a_mismatch_and_then_a_deadlock(gpu):
    mismatch, hang = gpu.hung("groups.py size").alarms
    assert (mismatch.kind, mismatch.step, hang.caused_by) == ("collective_mismatch", 7, mismatch.id)
    assert [call["shape"] for call in mismatch.evidence["calls"]] == [[128], [80]]
    assert hang.evidence["proved"]


def test_a_mismatch_that_nccl_completes_is_found_too(gpu):
    (mismatch,) = gpu.tracked("groups.py reduction", 2).alarms
    assert mismatch.step == 7
    assert [call["options"] for call in mismatch.evidence["calls"]] == ["sum", "max"]


def test_a_hang_after_many_batched_sends_is_at_its_own_step(gpu):
    (hang,) = gpu.hung("pipeline.py absent", timeout=6).alarms
    assert (hang.step, hang.ranks) == (31, (1,))
    assert awaited(hang) == ("send", site("pipeline.py", "in dist.batch_isend_irecv"), [0], [1])


def test_two_stages_that_both_send_first_are_a_deadlock(gpu):
    hang = gpu.hung("pipeline.py sends-first").only("hang")
    assert (hang.step, hang.ranks, hang.evidence["proved"]) == (31, (0, 1), True)


@pytest.mark.parametrize(
    ("job", "phase"),
    [
        ("stuck-forward", "forward"),
        ("stuck-backward", "backward"),
        ("stuck-forward --fsdp", "forward"),
    ],
)
def test_a_stuck_gpu_is_named_though_its_host_has_issued_everything(gpu, job, phase):
    outcome = gpu.hung(f"{JOB} {job}", timeout=6)
    (hang,) = outcome.alarms
    assert (hang.step, hang.ranks, hang.evidence["proved"]) == (7, (1,), False)
    assert causes(hang) == ["gpu_stuck"]
    assert (1, phase) in [(rank, stall.gpu) for rank, stall in outcome.logs.ranked(StallEvent)]


def test_a_lone_process_whose_gpu_is_stuck_is_told_so(gpu):
    (hang,) = gpu.hung("alone.py stuck", 1, timeout=6).alarms
    assert (hang.ranks, hang.step, causes(hang)) == ((0,), 6, ["gpu_stuck"])


def test_a_rank_that_holds_the_gil_while_it_waits_is_not_blamed(gpu):
    (hang,) = gpu.hung(f"{JOB} no-reduce --gil", timeout=8).alarms
    assert (hang.step, hang.ranks) == (7, (1,))


def test_among_replays_the_rank_that_stops_is_named(gpu):
    (hang,) = gpu.hung("graph.py --stop", timeout=6).alarms
    assert hang.ranks == (1,)


@pytest.mark.parametrize(
    "variables", [{}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}], ids=["watchdog", "blocking"]
)
def test_after_a_timeout_the_rank_that_never_came_is_named(gpu, variables):
    (crash,) = gpu.tracked(f"{JOB} no-reduce --wait --timeout 10", 2, code=1, **variables).alarms
    assert (crash.kind, crash.step, crash.ranks) == ("crash", 7, (1,))
    assert (crash.evidence["seconds"], crash.evidence["timed_out"]) == (10, [0])
    assert awaited(crash) == ("all_reduce", REDUCE, [0], [1])


def test_a_hang_that_ends_in_the_timeout_stays_the_cause(gpu):
    job = f"{JOB} no-reduce --timeout 14"
    hang, crash = gpu.tracked(job, 2, "--hang-timeout=6", code=1).alarms
    assert (hang.kind, hang.ranks, hang.resolved) == ("hang", (1,), False)
    assert (crash.ranks, crash.caused_by) == ((1,), hang.id)


def test_without_the_flight_recorder_the_coverage_says_so_and_counters_name_the_rank(gpu):
    size = "TORCH_NCCL_TRACE_BUFFER_SIZE"
    outcome = gpu.hung(f"{JOB} no-backward", timeout=6, **{size: "0"})
    hang = outcome.only("hang")
    assert (hang.step, hang.ranks, hang.evidence["awaited"]["waiting"]) == (7, (1,), [0])
    assert any(f"{size} is 0" in gap for gap in outcome.run.coverage.not_checked)


def test_on_rocm_the_dump_that_can_block_is_left_alone(gpu):
    outcome = gpu.hung(f"{JOB} no-reduce --rocm", timeout=6)
    assert (outcome.only("hang").step, outcome.only("hang").ranks) == (7, (1,))
    is_blind = any("ROCm" in gap for gap in outcome.run.coverage.not_checked)
    assert is_blind == ("2_16" not in gpu.python)  # whose recorder asks no communicator


@pytest.mark.parametrize(
    ("options", "phase"),
    [
        ("--gpu-seconds 0.05 0.45 --unread", "the forward pass"),
        ("--gpu-seconds 0.05 0.45 --fsdp", "the forward pass"),
        ("--loader-seconds 0 0.4", "data loading"),
    ],
)
def test_a_straggler_is_found_by_the_time_on_its_gpu(gpu, options, phase):
    (straggler,) = gpu.tracked(f"{JOB} {options}", 2).alarms
    assert straggler.ranks == (1,) and straggler.evidence["phase"].startswith(phase)


def test_time_in_the_loader_that_the_gpu_hides_is_no_straggler(gpu):
    job = f"{JOB} --gpu-seconds 0.5 0.5 --loader-seconds 0 0.3 --unread"
    outcome = gpu.tracked(job, 2)
    assert outcome.alarms == []
    assert sum(len(step.device_spent) for step in outcome.logs.events(StepEvent)) > 10
