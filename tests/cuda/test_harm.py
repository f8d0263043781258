import pytest

from tracker.runners.probe import events


@pytest.mark.parametrize(
    ("job", "steps"),
    [("loader.py", 15), ("loader.py --accumulate 2 --log-every 1", 7), ("alone.py fork", 65)],
)
def test_a_child_that_is_forked_while_values_are_on_their_way_is_not_harmed(gpu, job, steps):
    outcome = gpu.tracked(job)
    assert outcome.last_steps == [steps]
    assert "CUDA error" not in outcome.output


def test_a_long_capture_is_not_broken_and_replays_are_progress(gpu):
    outcome = gpu.tracked("graph.py --capture-seconds 4 --seconds 9", 2, "--hang-timeout=8")
    assert outcome.alarms == []
    assert [event.step for event in outcome.logs.events(events.CapturedEvent)] == [6, 6]


def test_a_pipeline_schedule_can_be_captured_and_eager_steps_after_it_are_recorded(gpu):
    outcome = gpu.tracked("graph_pipeline.py", 2)
    assert (outcome.alarms, outcome.last_steps) == ([], [6, 6])


def test_a_stuck_gpu_does_not_keep_a_process_from_ending(gpu):
    outcome = gpu.tracked("early_exit.py", code=1)
    assert outcome.only("crash").evidence["error"] == "OSError"
    assert outcome.last_steps == [6]
    assert "the steps from 7 on, which the GPU never finished." in outcome.run.coverage.not_checked


def test_a_step_that_the_gpu_has_finished_is_logged_though_the_host_blocks(gpu):
    outcome = gpu.hung("data_parallel.py no-more", timeout=6)
    assert outcome.last_steps == [6, 6]


def test_values_come_back_from_the_gpu_as_they_were(gpu):
    script = """
import torch
from tracker.runners.probe.device.readback import fetch, resolve

def filled(number):
    kinds = ((torch.float32, ()), (torch.int64, (3,)), (torch.bfloat16, (2, number % 40)))
    return [torch.full(shape, number % 200, dtype=dtype, device="cuda") for dtype, shape in kinds]

def listed(*tensors):
    return [tensor.tolist() for tensor in tensors]

for turn in range(3):  # buffers are used again, and some are dropped before they are written
    torch.cuda._sleep(300_000_000)
    first = fetch(listed, *filled(1))
    assert not first.ready()
    numbers = range(300 * turn, 300 * turn + 300)
    lates = {n: late for n in numbers if (late := fetch(listed, *filled(n))) and n % 3}
    torch.cuda.synchronize()
    assert {n: resolve(late) for n, late in lates.items()} == {n: listed(*filled(n)) for n in lates}
print("all equal")
"""
    assert gpu.execute([gpu.python, "-c", script], STANDIN_LAG_MS="0") == "all equal\n"


def test_updates_by_hand_are_steps_and_never_make_the_host_wait(gpu):
    outcome = gpu.tracked("by_hand.py in-place")
    assert outcome.last_steps == [20]
    assert len(outcome.logs.events(events.ParametersEvent)[0].gpus) == 1
    gpu.tracked("by_hand.py data")  # only values show these, and the stand-in computes none
