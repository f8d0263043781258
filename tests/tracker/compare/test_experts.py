"""Experts that live on some ranks only are paired with the reference's, however they are named."""

import pytest

from tracker.compare import Verdict, compare_runs
from tracker.render.comparison import report_text


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (("", 0), ("--ep 2", 4)),
        (("", 0), ("--ep 2 --dealt", 2)),
        (("", 0), ("--ep 2 --held dict", 2)),
        (("", 0), ("--ep 2 --held stacked", 2)),
        (("", 0), ("--ep 2 --held transposed", 2)),
        (("--held stacked", 0), ("--ep 2 --held stacked", 2)),
        (("--held stacked", 0), ("--ep 2", 4)),
        (("--copies", 0), ("--copies --ep 2 --strided", 4)),
        (("--copies", 0), ("--copies --ep 2 --dealt", 2)),
        (("--ep 2", 4), ("", 0)),
        (("--ep 2", 4), ("--ep 4", 4)),
    ],
    ids=str,
)
def test_experts_that_are_shared_out_correctly_match(recorded, reference, candidate):
    comparison = compare_runs(recorded("experts", *reference), recorded("experts", *candidate))
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert not comparison.unmatched
    losses = [loss for _, loss in comparison.reference.losses]
    assert [loss for _, loss in comparison.candidate.losses] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "cause", "step", "parameter", "ranks"),
    [
        ("first", "fresh_weights", 0, "0.experts.2.0.weight", (1,)),
        ("halved", "gradient_scale", 1, "1.experts.2.0.weight", (1,)),
        ("averaged", "backward", 1, "1.experts.3.2.weight", (0, 1)),
    ],
)
def test_a_fault_is_named_by_the_expert_of_the_reference(
    recorded, fault, cause, step, parameter, ranks
):
    candidate = recorded("experts", f"--ep 2 --fault {fault}", 2)
    (finding,) = compare_runs(recorded("experts", "", 0), candidate).findings
    assert (finding.evidence["cause"], finding.step) == (cause, step)
    assert (finding.parameters[0], finding.ranks) == (parameter, ranks)
