"""Whole parameters' norms and a job's samples, against the tensors of a plain model."""

import math
import re
from array import array

import numpy as np
import pytest

from tests.support.command_line import ROOT
from tests.support.history import synced
from tests.support.writing import WrittenRun
from tests.tracker.store.jobs import strategies
from tracker.runners.probe.events import MeshAxis, ParameterRow, ParametersEvent, StepEvent
from tracker.runners.probe.log import pack
from tracker.runners.probe.norm_codes import pack_norms
from tracker.store import layer_norms, layer_reader
from tracker.store.layer_reader import Measure, key_of
from tracker.store.schema import NORM_ARRAYS
from tracker.store.series import Scope

STAGED = {
    (0, "0.weight"): "embed.weight",
    (0, "1.weight"): "up.weight",
    (0, "1.bias"): "up.bias",
    (1, "0.weight"): "down.weight",
    (1, "1.weight"): "norm.weight",
    (1, "1.bias"): "norm.bias",
}
MEASURES = Measure.WEIGHT, Measure.GRADIENT, Measure.UPDATE, Measure.RATIO


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("ddp", 2),
        ("fsdp2", 2),
        ("tp", 4),
        ("pp", 2),
        heavy("hsdp", 4),
        heavy("fsdp1", 2),
        heavy("zero", 2),
    ],
)
def test_every_strategy_gives_the_figures_of_the_plain_model(record, store, strategy, ranks):
    run = record(strategies.__file__, strategy, ranks=ranks).assessment
    expected = strategies.from_the_tensors()
    rows = synced(store).rows("FROM parameter_norms WHERE step > 0 ORDER BY step, position")
    names = [(r["step"], STAGED.get((r["stage"], r["parameter"]), r["parameter"])) for r in rows]
    assert sorted(names) == sorted(expected)
    for name, row in zip(names, rows, strict=True):
        assert row["note"] is None
        assert (row["is_estimate"], row["update_error"]) in ((True, 0.09), (None, None))
        errors = 1e-4, 2e-3, row["update_error"], row["update_error"]
        for measure, value, error in zip(MEASURES, expected[name], errors, strict=True):
            assert row[measure] == (value and pytest.approx(value, rel=error)), (name, measure)

    for measure in MEASURES:
        groups = [[key_of(whole)] for whole in run.wholes]
        cells = layer_norms.read(store, run, Scope(run.run_id), groups, measure)
        viewed = np.array([row[measure] for row in rows], float)
        np.testing.assert_allclose(cells.high[:, 1:].T.ravel(), viewed, rtol=1e-6)

    counts = store.ask("SELECT DISTINCT samples, tokens, count(*) OVER () FROM throughput").rows
    assert counts == [(strategies.BATCH, strategies.BATCH * strategies.LENGTH, strategies.STEPS)]


def sharded(data):
    """Two ranks with a half each of `a` and `b`."""
    run = WrittenRun(data, names=("a", "b"))
    mesh = [MeshAxis(name="dp", ranks=0, placement="shard:0", data_parallel=True)]
    for rank, log in enumerate(run.ranks):
        shard = {"shape": [4], "dtype": "float32", "optimizer": 0, "offset": [4 * rank]}
        rows = [ParameterRow(model="Net", name=name, mesh=mesh, **shard) for name in run.names]
        log.write(ParametersEvent(rows=rows, groups=[[0, 1]], device="cpu"))
    return run


def drawn(store, run, measure=Measure.GRADIENT, **scope):
    """Of all parameters as one layer."""
    assessment = synced(store).assessment(run.id)
    keys = list(dict.fromkeys(map(key_of, assessment.wholes)))
    return layer_norms.read(store, assessment, Scope(run.id, **scope), [keys], measure)


def test_a_step_that_only_some_shards_have_reported_is_absent_until_all_have(data, store):
    run = sharded(data)
    gradients = [{"grad_norms": pack_norms([norm, 0.0])} for norm in (3.0, 4.0)]
    run.step(each=dict(enumerate(gradients)))
    query = "SELECT step, grad_norm FROM parameter_norms WHERE parameter = 'a' AND step > 0"
    for rank, steps in (0, [1]), (1, [1, 2]):
        run.ranks[rank].write(StepEvent(**run.checksums(2), **gradients[rank]))
        assert dict(synced(store).ask(query).rows) == pytest.approx(dict.fromkeys(steps, 5), 1e-3)
        cells = drawn(store, run)
        assert cells.starts[cells.is_measured[0]].tolist() == steps
        assert cells.has_zero[0, steps].all()


def test_one_shard_that_is_not_finite_is_enough(data, store):
    each = {r: {"grad_norms": pack_norms([a, None])} for r, a in enumerate((None, math.inf))}
    run = sharded(data).step(each=each)
    assert drawn(store, run).broken_step.max() == 1
    query = "SELECT parameter FROM parameter_norms WHERE isnan(grad_norm)"
    assert store.ask(query).rows == [("a",)]


def test_diverged_replicas_count_once_with_a_note_and_an_old_run_has_weight_norms(data, store):
    run = WrittenRun(data).step(2)
    run.step(drifted=[1], each={1: {"norms": pack(array("f", [3.5, 9, 3.5]))}}).end()
    query = """SELECT parameter, weight_norm, grad_norm, note FROM parameter_norms
        WHERE step = 3 ORDER BY position"""
    assert synced(store).ask(query).rows == [
        ("embed.weight", 3.5, None, None),
        ("head.weight", 3.5, None, "Its replicas have diverged; this is of rank 0."),
        ("head.bias", 3.5, None, None),
    ]


@pytest.mark.parametrize("most", [1000, 10_000])
def test_a_spike_and_a_nan_survive_in_a_long_run_but_a_skipped_overflow_hides_nothing(
    data, store, sealing, monkeypatch, most
):
    monkeypatch.setattr(layer_reader, "MAX_VALUES", most)
    monkeypatch.setattr(layer_reader, "_VALUES_AT_ONCE", 500)
    run, odd = WrittenRun(data, ranks=1), {337: 64.0, 600: math.nan, 800: math.inf}
    for step in range(1, 1001):
        norm = odd.get(step, 2.0)
        run.step(grad_norm=norm, grad_norms=pack_norms([norm, 0.0, None]), overflow=step == 800)
    cells = drawn(store, run.end())
    assert cells.is_sampled == (most == 1000) and cells.width == 4
    assert set(cells.high[cells.broken_step < 0]) == {2, 64}
    assert cells.high_step[cells.high == 64].tolist() == [337]
    assert cells.broken_step[cells.broken_step >= 0].tolist() == [600]
    assert drawn(store, run, window=(790, 810)).broken_step.max() == 800


def test_steps_that_were_trained_again_are_the_later_attempts(data, store):
    run = WrittenRun(data).step(6, grad_norms=pack_norms([1.0, None, None])).start(2, resumed_at=4)
    for step in 5, 6, 7:
        run.step(job_step=step, grad_norms=pack_norms([0.5, None, None]))
    assert drawn(store, run.end()).high[0, 1:].tolist() == [1, 1, 1, 1, 0.5, 0.5, 0.5]
    assert drawn(store, run, attempt=0).high[0, 1:].tolist() == [1] * 6
    query = "SELECT attempt, step FROM parameter_norms WHERE job_step = 6 AND grad_norm > 0"
    assert sorted(store.ask(query).rows) == [(0, 6), (1, 2)]


def test_the_queries_of_the_manual_have_answers(data, store):
    norms = dict.fromkeys(NORM_ARRAYS, pack_norms([1.0, 2.0, 4.0]))
    run = WrittenRun(data, run_id="drifted")
    run.step(3, phases=[1] * 6, sample_count=4, update_error=0.09, **norms).end()
    page = (ROOT / "docs/model.md").read_text(encoding="utf-8")
    answers = [synced(store).ask(sql).rows for sql in re.findall(r"```sql\n(.*?)```", page, re.S)]
    assert [len(rows) for rows in answers] == [3, 2, 1]
    assert all(None not in row for rows in answers for row in rows)
