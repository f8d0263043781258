"""Each scenario's jobs, on real ranks, get the diagnosis that its bug report needed."""

from dataclasses import replace

import pytest

from tracker.analysis.findings import Kind
from tracker.compare import compare_runs
from tracker.demo.player import trainer_arguments
from tracker.demo.scenarios import SCENARIOS, Job


def is_stuck(run):
    return any(found.kind is Kind.HANG for found in run.findings)


@pytest.fixture
def play(record, tmp_path):
    """The last act's findings. Every act must end as the scenario says."""

    def run(job):
        return record(
            *trainer_arguments(job, tmp_path),
            ranks=job.ranks,
            env={"TRACKER_MODULE_OUTPUTS": "1"} if job.module_outputs else {},
            until=is_stuck if job.hangs or job.finding is Kind.CRASH else None,
        )

    def play(name, more=""):
        runs = {}
        for act in SCENARIOS[name].acts:
            if isinstance(act, Job):
                runs[act.name] = run(replace(act, arguments=f"{act.arguments} {more}"))
                # On a loaded machine a rank may really be slow.
                findings = [f for f in runs[act.name].alarms if f.kind is not Kind.STRAGGLER]
                kinds = [found.kind for found in findings]
                assert act.finding in kinds if act.finding else not kinds, (act.name, findings)
            else:
                comparison = compare_runs(runs[act.reference].folder, runs[act.candidate].folder)
                assert comparison.verdict == act.verdict, comparison.summary
                findings = comparison.findings
        return findings

    return play


def test_lost_weights_differ_at_step_zero_and_look_fresh(play):
    first = play("lost-weights", "--steps 40")[0]
    assert first.step == 0 and "blocks.0.up.weight" in first.parameters
    assert "freshly initialised" in first.summary


def test_an_untied_embedding_parts_at_the_first_step(play):
    (found,) = play("untied", "--steps 4")
    assert (found.step, set(found.parameters)) == (1, {"embed.tokens.weight", "head.weight"})


def test_the_layer_that_a_loose_tolerance_lets_through_is_named(play):
    first = play("loose-tolerance", "--steps 3")[0]
    assert first.step == 1 and "blocks.1.up" in first.summary


def test_the_stage_that_overflowed_is_the_cause_of_the_hang(play):
    first, *rest = play("overflow-hang", "--at 3")
    assert (first.kind, first.step, first.ranks) == (Kind.OVERFLOW_DISAGREEMENT, 3, (2, 3))
    assert Kind.HANG in [found.kind for found in rest]


def test_a_gradient_that_is_a_thousandth_off_is_named(play):
    first = play("gradient-error", "--steps 3")[0]
    assert (first.step, first.parameters) == (1, ("blocks.0.down.weight",))


def test_a_short_batch_crashes_the_last_stage(play):
    (crash,) = [found for found in play("shape-crash", "--at 2") if found.kind is Kind.CRASH]
    assert crash.step == 2 and set(crash.ranks) <= {2, 3}
    assert "ValueError" in crash.summary
