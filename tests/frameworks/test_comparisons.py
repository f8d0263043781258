"""Each framework's strategies match a plain run, and a fault that is planted in them is named."""

import pytest

from tests.frameworks.case import marks
from tests.frameworks.comparisons import CASES, deepspeed
from tests.frameworks.jobs.witness import FAULT_STEP
from tests.support.scripts import Logged
from tracker.compare import Verdict
from tracker.monitor import Monitor
from tracker.render.comparison import report_text
from tracker.runners.probe.events import InstrumentFailedEvent


@pytest.mark.parametrize("case", [pytest.param(c, id=c.name, marks=marks(c)) for c in CASES])
def test_a_correct_strategy_matches(recorder, case):
    comparison = recorder.compare(case)

    assert not Logged(recorder.record(case.candidate)).events(InstrumentFailedEvent)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert not comparison.unmatched
    run = Monitor(recorder.record(case.candidate)).poll()
    assert not [found.summary for found in run.findings if found.is_alarm]


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        pytest.param(c, fault, id=f"{c.name}-{fault.name}", marks=marks(c))
        for c in CASES
        for fault in c.faults
    ],
)
def test_a_planted_fault_is_named_with_its_step_and_cause(recorder, case, fault):
    comparison = recorder.compare(case, fault)

    assert fault.is_named_by(comparison), report_text(comparison)


@pytest.mark.heavy
@pytest.mark.timeout(3600)
def test_under_deepspeed_the_norm_of_the_partitions_shows_a_loss_without_gradients(recorder):
    job = deepspeed.zero(2, "fp32").candidate
    run = Monitor(recorder.record(job, "--steps", "40", "--fault", "empty")).poll()

    alarms = [(found.kind, found.step) for found in run.findings if found.is_alarm]
    assert alarms == [("empty_loss", FAULT_STEP)]
