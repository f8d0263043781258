def test_a_resume_is_judged_without_a_wait_for_the_device(gpu):
    found = gpu.tracked("resume.py").only("inexact_resume")

    assert (found.step, found.evidence["reasons"]) == (5, ["optimizer rounded"])
