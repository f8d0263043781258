import pytest


def test_tensors_that_pile_up_on_the_gpu_are_found_by_the_allocators_counts(gpu):
    findings = gpu.tracked("leak.py", STANDIN_LAG_MS="1").run.findings
    (found,) = (one for one in findings if one.kind == "memory_growth" and one.key == "device")
    assert (found.step, found.is_alarm) == (1, True)
    assert found.evidence["bytes_per_step"] == pytest.approx(1 << 20, rel=0.05)
