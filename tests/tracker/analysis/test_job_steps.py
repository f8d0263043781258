"""One count of steps, in the terminal, in SQL and in every finding."""

import math
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.history import contents, synced
from tests.support.writing import NAMES, WrittenRun, digests_at
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor
from tracker.render import terminal
from tracker.runners.probe import events
from tracker.runners.probe.log import Log
from tracker.store import Store

TENSORS = [["weight", [4], "float32", "00000000000000aa"]]


def row(model, optimizer, name="weight"):
    return events.ParameterRow(
        model=model, name=name, shape=[4], dtype="float32", optimizer=optimizer
    )


@pytest.fixture
def store(data):
    return Store(data)


def crash(run):
    run.ranks[-1].write(
        events.ExceptionEvent(error="ValueError", message="bad row at step 3", step=run.steps + 1)
    )
    run.ranks[-1].write(events.ExitEvent(code=1))


def assessed(run):
    return Monitor(run.folder).poll()


@settings(max_examples=5, phases=[Phase.generate])
@given(st.data(), st.booleans())
def test_restarts_leave_one_count_whether_or_not_the_optimizer_keeps_one(
    tmp_path_factory, draws, is_recorded
):
    data = DataFolder(tmp_path_factory.mktemp("data"))
    run, store, start = WrittenRun(data), Store(data), 0
    rows, crashes, saves = [], [], []
    for attempt in range(draws.draw(st.integers(1, 3)) + 1):
        if attempt:
            crash(run)
            crashes.append(start + run.steps + 1)
            start = draws.draw(st.integers(start, start + run.steps))
            synced(store)
            run.start(2, resumed_at=start)
        for step in range(start + 1, start + draws.draw(st.integers(1, 6)) + 1):
            run.step(**{"job_step": step} if is_recorded else {})
            run.ranks[0].write(events.ConsoleEvent(train_step=run.steps, lines=[str(step)]))
            rows.append((attempt, step))
        digests = zip(NAMES, digests_at(step, len(NAMES)), strict=True)
        tensors = [[name, [4], "float32", f"{digest:016x}"] for name, digest in digests]
        run.ranks[0].write(events.SavedEvent(path="/last.pt", step=run.steps, tensors=tensors))
        saves.append((step,))
    run.end()

    def ask(query):
        return store.ask(query).rows

    found = synced(store).assessment(run.id)
    assert f"finished: {step} step" in terminal.summary_text(found)
    assert ask("SELECT steps, errors FROM runs") == [(step, 0)]
    for view in ("steps", "model_checksums", "checksums"):
        query = f"SELECT DISTINCT attempt, job_step FROM {view} WHERE step > 0 ORDER BY ALL"
        assert ask(query) == rows
    assert (
        ask("SELECT attempt, job_step FROM console WHERE line = job_step::TEXT ORDER BY ALL")
        == rows
    )
    assert ask("SELECT step FROM checkpoints ORDER BY attempt") == saves
    assert ask("SELECT max(job_step) FROM ranks GROUP BY attempt ORDER BY attempt") == saves
    assert ask("SELECT job_step FROM findings ORDER BY position") == [(one,) for one in crashes]
    for attempt, (finding, at) in enumerate(zip(found.findings, crashes, strict=True)):
        text = terminal.finding_text(finding)
        assert f"at step {at} of earlier attempt {attempt}" in text
        assert "bad row at step 3" in text  # the script's own words
    before = contents(store)
    store.rebuild()
    assert contents(store) == before


def test_a_finding_after_a_resume_speaks_only_of_the_jobs_steps(data):
    run = WrittenRun(data, ranks=3).step(50)
    crash(run)
    run.start(3, resumed_at=40).step(12, loss=1.0).step(loss=50.0).step(3, drifted=[2]).end()
    found = {one.kind: one for one in assessed(run).findings}
    for kind, own, job_step in (("loss_spike", 13, 53), ("replica_desync", 14, 54)):
        finding = found[kind]
        assert (finding.step, finding.job_step, finding.superseded) == (own, job_step, False)
        steps = re.findall(r"steps? (\S+)", terminal.finding_text(finding))
        numbers = [int(word.strip(".,:;)")) for word in steps if re.search(r"\d", word)]
        assert numbers[:2] == [job_step] * 2 and min(numbers) > 40


def test_a_crash_stands_until_the_job_trains_again_and_a_drift_stands_for_good(data):
    run = WrittenRun(data, ranks=3).step(2).step(2, drifted=[2])
    crash(run)
    run.start(3, resumed_at=2)

    def states():
        return {one.kind: (one.superseded, one.resolved) for one in assessed(run).findings}

    assert states() == {"replica_desync": (True, False), "crash": (True, False)}
    run.step().end()
    assert states() == {"replica_desync": (True, False), "crash": (True, True)}
    assert "2 findings of an earlier attempt" in terminal.summary_text(assessed(run))


@pytest.mark.parametrize(
    ("resumed_at", "recorded", "steps"),
    [
        pytest.param(0, None, 2, id="from scratch"),
        pytest.param(6, 5, 8, id="Adam has not counted a skipped step"),
        pytest.param(6, 0, 8, id="only the weights were loaded"),
        pytest.param(99, 500, 502, id="another run's checkpoint"),
        pytest.param(99, None, 2, id="another seed"),
    ],
)
def test_an_attempt_begins_where_its_weights_come_from(data, resumed_at, recorded, steps):
    run = WrittenRun(data).step(8).start(2, resumed_at)
    for step in (1, 2):
        run.step(**{} if recorded is None else {"job_step": recorded + step})
    assert assessed(run.end()).steps == steps


@pytest.mark.parametrize("loaded", [{"path": "/copy.pt", "tensors": TENSORS}, {"path": "/b.pt"}])
def test_a_restart_that_fails_before_its_first_step_is_placed_by_its_checkpoint(data, loaded):
    run = WrittenRun(data, ranks=1).step(5)
    run.ranks[0].write(events.SavedEvent(path="/tmp.pt", step=5, tensors=TENSORS))
    run.ranks[0].write(events.RenamedEvent(path="/tmp.pt", to="/b.pt", step=5))
    run.step(2)
    run.ranks, run.steps = (
        [Log(run.folder.path, events.ProcessEvent(role="rank", attempt=1, rank=0, world_size=1))],
        0,
    )
    run.ranks[0].write(events.LoadedEvent(step=0, **loaded))
    crash(run)
    found = assessed(run.end(1))
    assert (found.steps, [one.job_step for one in found.findings]) == (7, [6])


def test_a_checkpoint_is_listed_under_the_name_that_it_has_now(data, store):
    run = WrittenRun(data, ranks=1).step()
    for name in ("last", "best"):
        run.ranks[0].write(events.SavedEvent(path="/tmp.pt", step=1))
        run.ranks[0].write(events.RenamedEvent(path="/tmp.pt", to=f"/{name}.pt", step=1))
        synced(store)
    run.step().ranks[0].write(events.SavedEvent(path="/tmp.pt", step=2))
    run.ranks[0].write(events.RenamedEvent(path="/tmp.pt", to="/old.pt", step=1))
    rows = synced(store).ask("SELECT step, path FROM checkpoints ORDER BY ALL").rows
    assert rows == [(1, "/last.pt"), (1, "/old.pt"), (2, "/tmp.pt")]


def test_models_that_take_turns_have_a_curve_each_across_a_resume(data, store):
    def train(first, last):
        rows = [row("Critic", 0), row("Generator", 1), row("Teacher", None)]
        run.ranks[0].write(events.ParametersEvent(rows=rows))
        for step in range(first, last + 1):
            run.step(loss=1 / step)
            if step == last:
                synced(store)  # in the middle of a step
            run.step(loss=float(step), optimizers=[1])

    run = WrittenRun(data, ranks=1)
    train(1, 4)
    run.start(1, resumed_at=6)  # updates
    train(4, 6)
    found = synced(store).assessment(run.end().id)
    assert (found.steps, found.final_losses) == (6, {"Critic": 1 / 6, "Generator": 6})
    assert "6 steps, final losses 0.1667 (Critic) and 6 (Generator)" in terminal.summary_text(found)
    query = "SELECT DISTINCT model, job_step, loss FROM steps ORDER BY ALL"
    assert store.ask(query).rows == [
        *(("Critic", step, 1 / step) for step in range(1, 7)),
        *(("Generator", step, step) for step in range(1, 7)),
    ]


def test_models_that_are_updated_together_keep_a_loss_each(data, store):
    run = WrittenRun(data, ranks=1)
    rows = [row("Net", 0), row("Probe", 1)]
    run.ranks[0].write(events.ParametersEvent(rows=rows))
    run.step(loss=1.5, optimizers=[0, 1], losses={0: 1.5, 1: 7.0})
    query = "SELECT model, loss, (losses->'Probe')::DOUBLE FROM steps"
    assert synced(store).ask(query).rows == [("Net", 1.5, 7.0)]


def test_a_model_that_one_rank_trains_on_the_side_adds_no_step_and_is_not_the_loss(data):
    run, own = WrittenRun(data), 0
    for step in range(1, 6):
        run.ranks[1].write(events.StepEvent(step=step, loss=2.0))
        for fields in ({"loss": 2.0}, {"loss": 90.0, "optimizers": [1]}):
            run.ranks[0].write(events.StepEvent(step=(own := own + 1), **fields))
    found = assessed(run.end())
    assert (found.steps, found.final_loss) == (5, 2.0)


def test_workers_without_a_process_group_are_ranks_that_are_never_compared(data, cli):
    run = WrittenRun(data, ranks=1)
    worker = Log(
        run.folder.path,
        events.ProcessEvent(role="rank", attempt=0, rank=1, world_size=1, worker=True, pid=7),
    )
    worker.write(events.ParametersEvent(rows=[row("Net", 0, name) for name in run.names]))
    worker.write(events.BaselineEvent(**run.checksums(0)))
    for step in range(1, 5):
        worker.write(events.StepEvent(**run.checksums(step, drifted=True), loss=1.0))
    worker.write(events.StepEvent(**run.checksums(5), loss=math.nan, non_finite=[0]))
    worker.write(events.ExitEvent(code=0))
    run.step(2).step(loss=math.nan, non_finite=[0]).end()

    found = assessed(run)
    assert (found.attempts, found.world_size, found.layout, found.steps) == (1, 2, "2 workers", 5)
    assert [(one.kind, one.ranks, one.step) for one in found.findings] == [("non_finite", (1,), 5)]
    assert found.coverage.not_checked == []
    assert "2: rank 0 at step 3 and rank 1 at step 5" in cli.here("show", run.id).stdout
