"""What the probe does in a step in which nothing has changed."""

from pathlib import Path
from statistics import median

import pytest

from tests.support.ranks import never
from tests.support.scripts import TRAINING

JOB = Path(__file__).parent / "jobs" / "steady.py"


@pytest.mark.parametrize(
    ("kind", "ranks", "most"), [("plain", 1, 315), ("ddp", 2, 360), ("scaled", 1, 535)]
)
def test_a_steady_step_makes_few_calls(record, kind, ranks, most):
    recorded = record(JOB, kind, ranks=ranks, until=never)

    for rank, output in enumerate(recorded.outputs):
        calls = list(map(int, output.partition("calls")[2].splitlines()[0].split()))
        assert 0 < median(calls) <= most
        steps = recorded.events("step", rank)
        assert len(steps) == 112 and all(step.digest and step.loss for step in steps)


COMPILED = """
import torch._dynamo
from torch._dynamo import convert_frame
from torch.utils.data import DataLoader

files, compile_frame = [], convert_frame._compile

def noting(code, *args, **kwargs):
    files.append(code.co_filename)
    return compile_frame(code, *args, **kwargs)

convert_frame._compile = noting
batches = iter(DataLoader(torch.ones(64, 4), 2))

@torch.compile(backend="eager")
def step():
    optimizer.zero_grad()
    model(next(batches)).square().mean().backward()
    optimizer.step()

for number in range(12):
    step()
    if number == 3:
        early = len(files)
print("compiled", early > 0, len(files) - early, [one for one in files if "_tracker_probe" in one])
"""


def test_a_compiled_step_is_recorded_and_none_of_the_probe_is_compiled(scripts, record):
    recorded = record(scripts.write(TRAINING, COMPILED), until=never)

    assert "compiled True 0 []" in recorded.outputs[0]
    assert [bool(step.loss and step.batch) for step in recorded.events("step")] == [True] * 12
