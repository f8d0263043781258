import json
import math

import pytest
import torch

from tests.support.scripts import TRAINING
from tracker.runners.probe.device import histogram as counting


def logged(run, rank=0):
    return [(event.step, event.train_step, event.key) for event in run.events("media", rank)]


def test_histograms_have_the_keys_steps_and_counts_of_wandb(scripts, record):
    script = """
        import json, tracker
        other = torch.nn.Linear(2, 2, bias=False)
        run = tracker.init()
        tracker.watch(model, torch.nn.MSELoss(), "all", 2)
        run.watch(other, log="parameters", log_freq=4)
        for step in range(6):
            if step == 4:
                tracker.unwatch(model)
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().sum().backward()
            if step == 3:
                print(json.dumps([model.weight.grad.histc(64).tolist(), model.weight.max().item()]))
            optimizer.step()
            tracker.log({"a": 1}), tracker.log({"a": 2})
        assert not model._forward_hooks and not model.weight._backward_hooks
        run.finish()
        for _ in range(4):
            train_step()
    """
    run = record(scripts.write(TRAINING, script))
    keys = [f"{kind}/{name}" for name in ("weight", "bias") for kind in ("gradients", "parameters")]
    assert logged(run) == [
        *((2, 1, key) for key in keys),
        *((6, 3, key) for key in [*keys, "parameters/graph_1weight"]),
    ]
    gradient, weight = run.events("media")[4:6]
    assert [gradient.counts, weight.edges[-1]] == json.loads(run.outputs[0])


def test_by_default_gradients_are_logged_at_every_thousandth_pass_with_no_init(scripts, record):
    script = """
        import tracker
        tracker.watch(model)
        for step in range(1001):
            (model(torch.ones(4)).sum() + model.bias.sum() * float("nan")).backward()
    """
    assert logged(record(scripts.write(TRAINING, script))) == [(0, 0, "gradients/weight")]


def test_wrong_arguments_are_explained_and_the_job_goes_on(scripts, record):
    script = """
        import tracker
        tracker.watch(model, log="gradient"), tracker.watch(model, log_freq=None)
        tracker.watch(model, log=None, log_freq=1), tracker.unwatch(object())
        train_step()
    """
    run = record(scripts.write(TRAINING, script))
    assert logged(run) == [] and len(run.events("step")) == 1
    assert "log is 'gradient', but" in run.outputs[0] and "log_freq is None" in run.outputs[0]


def test_the_histogram_of_a_shard_says_so(scripts, record):
    script = """
        import torch, torch.distributed as dist, tracker
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(4, 3, bias=False), mesh=init_device_mesh("cpu", (2,)))
        tracker.watch(model, log="all", log_freq=1)
        model(torch.randn(2, 4)).sum().backward()
    """
    run = record(scripts.write(script), ranks=2)
    for rank, size in enumerate([8, 4]):
        found = {event.key: sum(event.counts) for event in run.events("media", rank)}
        assert found == {"gradients/weight (shard)": size, "parameters/weight (shard)": size}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("count", [counting._count_by_sorting, counting._count])
def test_only_finite_values_are_counted_in_any_layout(dtype, count, monkeypatch):
    monkeypatch.setattr(counting, "PIECE", 50)
    monkeypatch.setattr(counting, "_count", count)
    values = torch.tensor([*range(-64, 65), math.nan, math.inf, -math.inf], dtype=dtype)
    edges, counts = counting.histogram(values.view(12, 11).T)
    assert (edges, counts) == (list(range(-64, 65, 2)), [2] * 63 + [3])
    assert counting.histogram(torch.tensor([3, 3, math.nan], dtype=dtype)) == ([2.5, 3.5], [2])
    assert counting.histogram(torch.tensor(math.inf, dtype=dtype)) is None
    most = torch.finfo(dtype).max
    edges, counts = counting.histogram(torch.tensor([-most, 0, most], dtype=dtype))
    assert (edges[::32], counts[0], counts[32], counts[63]) == ([-most, 0, most], 1, 1, 1)
