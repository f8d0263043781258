import json

import pytest

from tracker.runners.probe import events

# The stand-in's kernels compute nothing, and fail the self-test.
FORCED = {"TRACKER_KERNEL": "triton"}
QUICK = {"STANDIN_LAG_MS": "1"}


def added(gpu, job, **variables):
    gpu.plain(job, 2, **QUICK)
    own = gpu.take_counts()
    outcome = gpu.tracked(job, 2, **QUICK, **variables)
    return outcome, {name: count - own[name] for name, count in gpu.take_counts().items()}


@pytest.mark.parametrize("job", ["cost.py 148", "cost.py 3000", "cost.py 49 --frozen --save"])
def test_a_step_gains_few_launches_and_no_wait(gpu, job):
    outcome, more = added(gpu, job, **FORCED)
    print(job, more)  # for the table in docs/gpus.md: run with -rP
    assert 0 < more["launches"] <= 16 and more["syncs"] == 0
    assert [bool(step.digest) for step in outcome.logs.events(events.StepEvent)] == [True] * 2 * 46
    assert len(outcome.logs.events(events.SavedEvent)) == ("--save" in job)


def test_without_the_kernel_the_host_does_not_wait_either(gpu):
    _, more = added(gpu, "cost.py 12", TRACKER_KERNEL="torch", TRACKER_TIME_BUDGET="off")
    assert more["launches"] > 16 and more["syncs"] == 0


def thinning(outcome):
    """Why a time budget was on."""
    return next((e.without_kernel for e in outcome.logs.events(events.ThinnedEvent)), None)


def test_the_kernel_is_the_default_only_where_its_self_test_has_passed(gpu, tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    refuted = gpu.tracked("alone.py await-verdict", **cache)
    reason = thinning(refuted)
    assert reason == "it failed its self-test on this GPU (its sketches of torch.float32 are wrong)"
    assert any(reason in gap for gap in refuted.run.coverage.not_checked)
    steps = refuted.logs.events(events.StepEvent)
    assert all(step.grad_norm is not None for step in steps)
    assert 8 <= sum(bool(step.digest) for step in steps) < len(steps) == 65
    assert "loaded:\n" in refuted.output  # none of torch's own Triton kernels either

    (verdict,) = (tmp_path / "cache" / "tracker").glob("triton-????????")
    verdict.write_text(json.dumps({"problem": None}))
    proved = gpu.tracked("alone.py train", TRACKER_TIME_INSTRUMENTS="1", **cache)
    assert thinning(proved) is None
    assert {cost.kernel for cost in proved.logs.events(events.CostEvent)} == {"triton"}


def test_no_self_test_is_started_on_a_gpu_that_the_job_fills(gpu, tmp_path):
    outcome = gpu.tracked("alone.py fill", XDG_CACHE_HOME=str(tmp_path / "cache"))
    reason = thinning(outcome)
    assert reason == "the GPU has no room for its self-test; run `tracker doctor --gpu` once"
    assert not list(tmp_path.glob("cache/tracker/triton-*"))


def test_a_kernel_that_cannot_be_built_gives_way_to_torch(gpu, tmp_path):
    outcome = gpu.tracked("alone.py train", TRITON_CACHE_DIR=str(tmp_path), CC="false", **FORCED)
    assert outcome.output.count("the Triton kernel is not used") == 1
    assert outcome.logs.events(events.BaselineEvent)[0].weight_sketches
    assert "it failed with" in thinning(outcome)
