"""The five public bug reports that set tracker's scope, each replayed in its own framework.

    python3 dev.py heavy tests/frameworks/test_founding_reports.py

docs/frameworks.md says how each is run. Every fault has a repaired twin.
"""

import pytest

from tests.frameworks.comparison import Job
from tests.frameworks.comparisons import colossalai, oneflow
from tests.support.scripts import Logged
from tracker.analysis.assessment import Status
from tracker.analysis.findings import Severity
from tracker.compare import Verdict
from tracker.monitor import Assessor
from tracker.render.comparison import report_text
from tracker.runners.probe.events import InstrumentFailedEvent, StepEvent

# The first test in an environment also builds it.
pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]


def alarms(folder):
    """Cause first."""
    assert not Logged(folder).events(InstrumentFailedEvent)
    found = Assessor().assess(folder).findings
    return [finding for finding in found if finding.severity is not Severity.INFO]


def assert_quiet(folder):
    assert (Assessor().assess(folder).status, alarms(folder)) == (Status.FINISHED, [])


def assert_match(recorder, case):
    comparison = recorder.compare(case)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert_quiet(recorder.record(case.candidate))


def divergence(recorder, case):
    comparison = recorder.compare(case, *case.faults)
    assert comparison.verdict is Verdict.DIVERGED, report_text(comparison)
    return comparison.findings[0]


class TestDroppedPretrainedWeights:
    """ColossalAI #4319: `PipelinableContext` builds the stages of a pretrained ResNet anew."""

    def test_every_parameter_looks_freshly_initialised_at_step_0(self, recorder):
        found = divergence(recorder, colossalai.PIPELINE)

        assert (found.evidence["cause"], found.step) == ("fresh_weights", 0)
        assert (found.parameters[0], len(found.parameters)) == ("conv1.weight", 22)

    def test_stages_that_load_their_weights_match_data_parallelism(self, recorder):
        assert_match(recorder, colossalai.PIPELINE)


class TestEmbeddingTiedAcrossStages:
    """OneFlow #6783: the embedding moves along with the decoder, and a new wrapper unties them."""

    job = oneflow.PIPELINE.candidate

    def test_the_crash_names_the_module_whose_parameters_are_apart(self, recorder):
        first, *_ = alarms(recorder.record(self.job, "--fault", "misplaced"))

        assert (first.kind, first.step, first.parameters) == ("crash", 1, ("embed.words.weight",))
        apart = sorted(first.evidence["devices"].values())
        assert apart == [["embed.norm.weight", "embed.norm.bias"], ["embed.words.weight"]]

    def test_the_two_copies_diverge_at_the_first_step(self, recorder):
        (found,) = alarms(recorder.record(self.job, "--fault", "untied"))

        assert (found.kind, found.step, found.ranks) == ("tied_weight_desync", 1, (0, 1))
        assert set(found.parameters) == {"embed.words.weight", "decoder.weight"}

    def test_copies_that_add_up_their_gradients_match_one_process(self, recorder):
        assert_match(recorder, oneflow.PIPELINE)


class TestShardedVit:
    """ColossalAI's own test held `ColoParameter`'s gradients to plain torch's with `atol=2.0`."""

    @pytest.mark.parametrize("case", [colossalai.ROWS, colossalai.COLUMNS], ids=["rows", "columns"])
    def test_correct_shards_match_at_the_tolerance_of_float32(self, recorder, case):
        assert_match(recorder, case)

        assert recorder.compare(case).precision == "float32"

    def test_a_missing_all_reduce_of_outputs_is_a_wrong_forward_pass(self, recorder):
        found = divergence(recorder, colossalai.ROWS)

        assert (found.evidence["cause"], found.step) == ("forward", 1)

    def test_a_missing_all_reduce_of_gradients_is_named_though_that_test_passes(self, recorder):
        case = colossalai.COLUMNS
        found = divergence(recorder, case)

        (fault,) = case.faults
        assert (found.evidence["cause"], found.step) == (fault.cause, 1)
        assert found.parameters[0] == fault.parameter
        runs = (
            recorder.record(case.reference),
            recorder.record(case.candidate, "--fault", fault.name),
        )
        assert sum(map(largest_gradient, runs)) < 2.0


def largest_gradient(folder):
    printed = (line.partition("largest gradient:") for line in Logged(folder).console("stdout"))
    return max(float(value) for _, found, value in printed if found)


class TestVitInTheEngine:
    """ColossalAI-Examples #134: tp2 × pp2 in fp16 crashes, and once that is mended, hangs."""

    job = colossalai.legacy("legacy_vit_pipeline.py --overflow 86 --steps 88", ranks=4)

    def test_the_crash_is_the_receiving_stages_with_one_traceback(self, recorder):
        (crash,) = alarms(recorder.record(self.job, "--fault", "shape"))

        assert (crash.kind, crash.step, crash.evidence["error"]) == ("crash", 1, "TypeError")
        assert crash.ranks and set(crash.ranks) <= {2, 3}
        traceback = crash.evidence["traceback"]
        assert "in recv_forward" in traceback and traceback.count("Traceback") == 1

    def test_the_hang_is_the_last_stages_overflow_at_step_86(self, recorder):
        cause, *effects = alarms(recorder.record(self.job, "--fault", "overflow"))

        assert (cause.kind, cause.step, cause.ranks) == ("overflow_disagreement", 86, (2, 3))
        (hang,) = (finding for finding in effects if finding.kind == "hang")
        assert (hang.step, hang.ranks, hang.caused_by) == (86, (2, 3), cause.id)
        awaited = hang.evidence["awaited"]
        assert (awaited["op"], awaited["waiting"], awaited["absent"]) == (
            "all_reduce",
            [0, 1],
            [2, 3],
        )
        (stack,) = (own["frames"] for own in hang.evidence["stacks"] if own["ranks"] == [0, 1])
        assert "clip_grad_norm_fp32" in [frame["function"] for frame in stack]

    def test_stages_that_agree_on_the_overflow_all_skip_that_step(self, recorder):
        folder = recorder.record(self.job)

        assert_quiet(folder)
        steps = Logged(folder).ranked(StepEvent)
        skipped = sorted((rank, step.step) for rank, step in steps if step.overflow)
        assert skipped == [(rank, 86) for rank in range(4)]


class TestUntrainedDriver:
    """ray_lightning: the workers train a copy, and the driver saves the model that it had."""

    job = Job("on_loopback.py ray_lightning_fit.py", environment="ray_lightning", launcher="python")

    def test_the_saved_model_is_that_of_step_0(self, recorder):
        (found,) = alarms(recorder.record(self.job, "--fault", "untrained"))

        assert (found.kind, found.severity, found.key) == (
            "stale_checkpoint",
            Severity.ERROR,
            "driver",
        )
        assert found.evidence["path"].endswith("final.pt")
        assert {"body.0.weight", "head.weight"} <= set(found.parameters)

    def test_a_driver_that_gets_the_weights_back_raises_no_alarm(self, recorder):
        assert_quiet(recorder.record(self.job))
