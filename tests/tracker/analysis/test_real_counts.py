"""Steps and losses as real jobs count them."""

import sys

import pytest

RESUMING = """
import os, signal, torch
from torch import nn

torch.manual_seed(0)
maker, judge = nn.Linear(3, 2), nn.Linear(2, 1)
models = nn.ModuleDict({"maker": maker, "judge": judge})
optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (judge, maker)]
start = 0
if os.path.exists("step-4.pt"):
    models.load_state_dict(torch.load("step-4.pt"))
    start = 4
loader = torch.utils.data.DataLoader(torch.randn(25, 3), 8)
step = start
for epoch in range(start // 4, 3):
    totals = [0, 0]
    for x in loader:
        step += 1
        for index, optimizer in enumerate(optimizers):
            loss = (judge(maker(x)) - index).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals[index] += loss.item() * len(x) / 25
        if step == 6 and not start:
            os.kill(os.getpid(), signal.SIGKILL)
    torch.save(models.state_dict(), f"step-{step}.pt")
print(*totals)
"""

LOGGING = """
import time, tracker

for step in range(1, 41):
    tracker.log({"loss": 1 / step}, step=step)
    time.sleep(0.2)
"""


def test_two_models_under_sgd_are_killed_and_resumed(cli):
    (cli.cwd / "train.py").write_text(RESUMING)
    command = ("run", "--id", "job", "--", sys.executable, "train.py")
    assert "killed: 6 steps" in cli(*command, code=None).stderr
    again = cli(*command)
    assert "finished: 12 steps" in again.stderr

    def rows(query):
        return [tuple(row.values()) for row in cli.sql(query)]

    judge, maker = map(float, again.stdout.split())
    assert f"final losses {judge:.4g} (" in again.stderr
    assert rows("SELECT steps, final_loss, errors FROM runs") == [(12, pytest.approx(maker), 0)]
    saved = rows("SELECT step, parse_filename(path) FROM checkpoints ORDER BY step")
    assert saved == [(step, f"step-{step}.pt") for step in (4, 8, 12)]
    curves = rows("SELECT list(job_step ORDER BY step) FROM steps WHERE attempt = 1 GROUP BY model")
    assert curves == [(list(range(5, 13)),)] * 2
    shown = cli.here("show", "job").stdout
    assert "steps 1 to 6" in shown and "steps 5 to 12" in shown
    assert "crash at step 7 of earlier attempt 0" in shown


def test_a_job_that_only_logs_is_not_hung(cli):
    (cli.cwd / "train.py").write_text(LOGGING)
    options = ("--hang-timeout=3", "--on-hang=kill")
    told = cli("run", *options, "--", sys.executable, "train.py").stderr
    assert "finished: 40 steps, final loss 0.025, no findings" in told
