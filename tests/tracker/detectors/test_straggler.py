import pytest

from tests.support.ranks import of_kind, script
from tests.support.waiting import Scene, message
from tracker.runners.probe.events import BaselineEvent, ParameterRow, ParametersEvent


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
