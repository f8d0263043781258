import random

import pytest

from tests.support.ranks import of_kind, script
from tests.support.waiting import Scene, call, message
from tracker.runners.probe.events import (
    BaselineEvent,
    CollectivesEvent,
    ParameterRow,
    ParametersEvent,
)


def spent(data=1, forward=20, backward=40, waiting=1, cpu=65, queued=0):
    return {"spent": [data, forward, backward, 4, waiting, cpu, queued]}


def play(ranks, steps=12, tables=None, device="cpu"):
    scene = Scene(len(ranks), steps=0)
    for rank, name in enumerate(tables or "w" * len(ranks)):
        row = ParameterRow(model="Net", name=name, shape=[1], dtype="float32")
        scene.tell(rank, ParametersEvent(rows=[row], device=device))
        scene.tell(rank, BaselineEvent(step=0))
    for number in range(1, steps + 1):
        each = dict(enumerate(ranks))
        if device != "cpu":  # a GPU's times come later, and later on some ranks than on others
            each = {
                r: {"device_spent": [[number - r - 1, *own["spent"][:5]]]}
                for r, own in each.items()
            }
        scene.step(each=each)
    return scene


def test_the_slow_rank_is_named_with_its_phase_and_its_cost(snapshot):
    scene = play([spent(waiting=301), spent(data=301), spent(waiting=301)])
    (straggler,) = scene.found("straggler")
    facts = [straggler.evidence[key] for key in ("phase", "seconds", "share", "steps")]
    assert (straggler.ranks, facts) == ((1,), ["data loading", 0.3, 0.82, 10])
    assert message(straggler) == snapshot


def test_it_resolves_once_the_rank_has_kept_up_for_a_while():
    scene = play([spent(waiting=301), spent(forward=320)])
    for _ in range(50):
        scene.step()
    assert [one.resolved for one in scene.found("straggler")] == [True]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_wait_that_cannot_be_seen_is_not_held_against_the_rank_that_waits(device):
    scene = play([spent(forward=320), spent(data=301)], device=device)
    assert [one.ranks for one in scene.found("straggler")] == [(1,)]


def test_a_slow_gpu_is_named_by_the_time_measured_on_it(snapshot):
    scene = play([spent(waiting=301), spent(backward=340)], steps=14, device="cuda:0")
    (straggler,) = scene.found("straggler")
    assert (straggler.ranks, straggler.step) == ((1,), 3)
    assert (straggler.evidence["phase"], straggler.evidence["seconds"]) == (
        "the backward pass",
        0.3,
    )
    assert message(straggler) == snapshot


def test_time_in_the_loader_on_the_host_of_a_gpu_says_nothing():
    scene = play([spent(), spent()], steps=0, device="cuda:0")
    for _ in range(12):
        scene.step(each={0: spent(waiting=301), 1: spent(data=301)})
    assert scene.found("straggler") == []


def test_a_rank_that_only_had_to_share_its_core_is_no_straggler():
    scene = play([spent(waiting=301), spent(forward=320, queued=290)])
    assert scene.found("straggler") == []


@pytest.mark.parametrize(("cpu", "expected"), [(365, []), (65, [(1,)])])
def test_a_pipeline_stage_may_compute_for_longer_but_not_idle(cpu, expected):
    scene = play([spent(waiting=301), spent(forward=320, cpu=cpu)], tables="ab")
    assert [one.ranks for one in scene.found("straggler")] == expected


@pytest.mark.parametrize(
    ("slow", "phase", "device"),
    [
        ({"data": 8}, "data loading", "cpu"),
        ({"backward": 47}, "the backward pass", "cpu"),
        ({"backward": 47}, "the backward pass", "cuda:0"),
    ],
)
def test_a_tenth_of_a_step_is_found_after_enough_steps_and_dated_back(slow, phase, device):
    ranks = [spent(waiting=8), spent(**slow)]
    assert play(ranks, steps=15, device=device).found("straggler") == []
    (found,) = play(ranks, steps=30, device=device).found("straggler")
    assert (found.ranks, found.step, found.evidence["phase"]) == ((1,), 3, phase)


@pytest.mark.parametrize(
    ("other", "tables"),
    [
        (spent(forward=24), "ww"),  # too little to matter
        (spent(forward=32, queued=11), "ww"),  # it waited for a core
        (spent(forward=32), "ab"),  # it has another role
    ],
)
def test_a_short_delay_that_has_a_reason_or_is_too_short_is_no_straggler(other, tables):
    waiting = other["spent"][1] - 19
    assert play([spent(waiting=waiting), other], 80, tables).found("straggler") == []


@pytest.mark.parametrize(("slower", "expected"), [(12, [(1,)]), (0, [])])
def test_on_a_busy_machine_ranks_are_compared_without_their_waits_for_a_core(slower, expected):
    def busy(forward, waiting, at_work):
        return {"spent": [*spent(1, forward, 40, waiting, queued=at_work + 3)["spent"], at_work]}

    scene = play([busy(20 + 15, slower + 13, 15), busy(20 + 25 + slower, 3, 25)], steps=40)
    assert [one.ranks for one in scene.found("straggler")] == expected


@pytest.mark.parametrize(
    ("slower", "waits", "expected"), [(50, 1, [(1,)]), (0, 1, []), (50, 0, [])]
)
def test_a_crowded_machine_hides_no_delay_that_the_others_wait_for(slower, waits, expected):
    scene, chance = play([spent()] * 2, steps=0), random.Random(0)

    def crowded(forward):
        queued, waiting = chance.randrange(100, 250), waits * chance.randrange(60, 400)
        own = spent(1, forward + queued, 1, waiting, queued=queued)
        return {"spent": [*own["spent"], queued]}

    for _ in range(60):
        scene.step(each={0: crowded(300), 1: crowded(300 + slower)})
    assert [one.ranks for one in scene.found("straggler")] == expected


def test_stages_whose_parameters_have_the_same_names_may_be_uneven():
    scene = play([spent(), spent()], steps=0)
    scene.tell(0, CollectivesEvent(entries=[call("send", step=1, peer=1)]))
    for _ in range(60):
        scene.step(each={0: spent(waiting=13), 1: spent(forward=32)})
    assert scene.found("straggler") == []


def test_inputs_of_random_lengths_blame_no_rank_but_one_that_turns_slow():
    scene, chance = play([spent()] * 4, steps=0), random.Random(0)
    for number in range(1, 1261):
        times = [chance.randrange(20, 36) + 16 * (rank == 2 and number > 1200) for rank in range(4)]
        scene.step(each={r: spent(forward=t, waiting=max(times) - t) for r, t in enumerate(times)})
    (found,) = scene.found("straggler")
    assert found.ranks == (2,) and 1195 <= found.step <= 1205


# A delay that a loaded machine has drowned is doubled, so the outcome depends on no speed.
TRAINING = """
    net, delay = DDP(model), 0.15

    def dawdle(gradient):
        if rank == 1 and step % EVERY == 0:
            time.sleep(delay)

    model.weight.register_hook(dawdle)
    for step in range(1, 1000):
        train(net)
        done = torch.tensor(float(DONE))
        dist.all_reduce(done)
        if done:
            break
        delay *= 2 if step % 20 == 0 else 1
"""


def test_a_rank_with_a_slow_backward_pass_is_named_although_all_wait_in_theirs(record, tmp_path):
    def stop_once_named(run):
        if of_kind(run, "straggler"):
            (tmp_path / "named").touch()

    body = TRAINING.replace("EVERY", "1").replace("DONE", "os.path.exists('named')")
    recorded = record(script(tmp_path, body), ranks=3, until=stop_once_named)
    (straggler,) = of_kind(recorded.assessment, "straggler")
    assert (straggler.ranks, straggler.evidence["phase"]) == ((1,), "the backward pass")


def test_a_rank_that_is_slow_now_and_then_is_no_straggler(record, tmp_path):
    body = TRAINING.replace("EVERY", "3").replace("DONE", "step == 18")
    recorded = record(script(tmp_path, body), ranks=3)
    assert recorded.events("step", rank=1)[-1].spent
    assert recorded.alarms == []
