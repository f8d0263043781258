"""Each scenario's jobs, on real ranks, get the diagnosis that its bug report needed."""

from dataclasses import replace

import pytest

from tracker.compare import compare_runs
from tracker.demo.runner import trainer_arguments
from tracker.demo.scenarios import SCENARIOS, Job


def is_stuck(run):
    return any(found.kind == "hang" for found in run.findings)


@pytest.fixture
def run_scenario(record, tmp_path):
    """The last command's findings. Every command must end as the scenario says."""

    def run(job):
        return record(
            *trainer_arguments(job, tmp_path),
            ranks=job.ranks,
            env={"TRACKER_MODULE_OUTPUTS": "1"} if job.module_outputs else {},
            until=is_stuck if job.hangs or job.finding == "crash" else None,
        )

    def run_scenario(name, more=""):
        runs = {}
        for command in SCENARIOS[name].commands:
            if isinstance(command, Job):
                runs[command.name] = run(replace(command, arguments=f"{command.arguments} {more}"))
                # On a loaded machine a rank may really be slow.
                findings = [f for f in runs[command.name].alarms if f.kind != "straggler"]
                kinds = [found.kind for found in findings]
                assert command.finding in kinds if command.finding else not kinds, (
                    command.name,
                    findings,
                )
            else:
                comparison = compare_runs(
                    runs[command.reference].folder, runs[command.candidate].folder
                )
                assert comparison.verdict == command.verdict, comparison.summary
                findings = comparison.findings
        return findings

    return run_scenario


def test_lost_weights_differ_at_step_zero_and_look_fresh(run_scenario):
    first = run_scenario("lost-weights", "--steps 40")[0]
    assert first.step == 0 and "blocks.0.up.weight" in first.parameters
    assert "freshly initialised" in first.summary


def test_an_untied_embedding_diverges_at_the_first_step(run_scenario):
    (found,) = run_scenario("untied", "--steps 4")
    assert (found.step, set(found.parameters)) == (1, {"embed.tokens.weight", "head.weight"})


def test_the_layer_that_a_loose_tolerance_lets_through_is_named(run_scenario):
    first = run_scenario("loose-tolerance", "--steps 3")[0]
    assert first.step == 1 and "blocks.1.up" in first.summary


def test_the_stage_that_overflowed_is_the_cause_of_the_hang(run_scenario):
    first, *rest = run_scenario("overflow-hang", "--at 3")
    assert (first.kind, first.step, first.ranks) == ("overflow_disagreement", 3, (2, 3))
    assert "hang" in [found.kind for found in rest]


def test_a_gradient_that_is_a_thousandth_off_is_named(run_scenario):
    first = run_scenario("gradient-error", "--steps 3")[0]
    assert (first.step, first.parameters) == (1, ("blocks.0.down.weight",))


def test_a_short_batch_crashes_the_last_stage(run_scenario):
    (crash,) = [found for found in run_scenario("shape-crash", "--at 2") if found.kind == "crash"]
    assert crash.step == 2 and set(crash.ranks) <= {2, 3}
    assert "ValueError" in crash.summary
