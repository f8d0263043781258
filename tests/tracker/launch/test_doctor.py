import re

import pytest

from tests.support.supervised import python_job
from tests.support.writing import WrittenRun
from tracker.launch import doctor
from tracker.monitor import Assessor
from tracker.runners.probe.events import CostEvent
from tracker.runners.probe.instruments.budget.settings import DISK_BUDGET

ENDLESS = """
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        time.sleep(0.01)
"""


def test_an_endless_job_is_ended_and_priced_and_leaves_no_run(cli, data):
    job = python_job(cli.cwd, ENDLESS)
    out = cli("doctor", "--steps", 10, "--", *job, env={"TRACKER_KERNEL": "torch"}).stdout
    assert "tracker ended the job" in out
    assert "Checked: 2 parameters" in out
    assert "(mean of steps 6-10)" in out
    assert {"steps", "weights", "gradients"} <= set(re.findall(r"^(\w+) +\d+\.\d{3}$", out, re.M))
    assert "Checksums are taken by torch operations" in out
    assert "ERROR" not in out
    assert not data.path.exists()


@pytest.mark.parametrize(("own", "code"), [(0, doctor.NO_STEP), (7, 7)])
def test_a_job_that_never_steps_does_not_pass(cli, data, own, code):
    kept = data.new_run()
    out = cli("doctor", "--", *python_job(cli.cwd, f"sys.exit({own})"), code=code).stdout
    assert "No step was seen" in out
    assert "Cost" not in out
    assert list(data.path.iterdir()) == [kept.path.parent]


@pytest.mark.parametrize(
    ("arguments", "environment", "code", "cause"),
    [
        ([], {}, 2, "no command"),
        (["--", "no-such-program"], {}, 127, "command not found"),
        (["--", "true"], {DISK_BUDGET: "lots"}, 2, DISK_BUDGET),
        (["--", "true"], {"TRACKER_DIR": "/dev/null/data"}, 125, "cannot write"),
    ],
)
def test_bad_input_gets_one_sentence(cli, data, arguments, environment, code, cause):
    [line] = cli("doctor", *arguments, env=environment, code=code).stderr.splitlines()
    assert cause in line
    assert not data.path.exists()


def test_the_report_gives_the_dearest_rank_without_the_first_steps(data, monkeypatch, snapshot):
    monkeypatch.setenv(DISK_BUDGET, "1MB")
    written = WrittenRun(data)
    for step in range(1, 7):
        written.step()
        for rank, log in enumerate(written.ranks):
            spent = {"loss": 0.001, "weights": (0.004, 0.009)[rank] if step in (3, 4) else 1}
            log.write(CostEvent(step=step, seconds=0.11, instruments=spent, kernel="c"))
    run = Assessor().assess(written.end().folder)
    costs = doctor.read_costs(written.folder, run, steps=4)
    text = doctor.report(doctor.Diagnosis(run, costs, was_ended=False, exit_code=0))
    assert (costs[1].steps, costs[1].share) == (range(3, 5), pytest.approx(0.1))
    # A line's length varies with the digits of its time.
    a_day = text.partition("Logs: ")[2].partition(" GB")[0]
    assert float(a_day) == pytest.approx(0.385, abs=0.01)
    assert text[text.index("Cost:") :].replace(f"Logs: {a_day}", "Logs: N") == snapshot
