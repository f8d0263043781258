"""The job's tracebacks and warnings are as they would be without the probe."""

import re

from tests.support.scripts import TRAINING

FAILURES = """
import os, traceback, warnings
warnings.simplefilter("always")

class Broken(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    __getitem__ = lambda self, index: 1 / 0

train_step()
torch.save(model.state_dict(), "model.pt")
x = torch.ones(2, requires_grad=True)
for fail in (
    lambda: model(torch.ones(2, 4)).backward(),
    lambda: torch.autograd.grad(x * 2, x),
    lambda: next(iter(torch.utils.data.DataLoader(Broken()))),
    lambda: model.load_state_dict({}),
    lambda: torch.load("missing.pt"),
    lambda: os.replace("missing.pt", "model.pt"),
):
    try:
        fail()
    except Exception:
        traceback.print_exc()
torch.autograd.grad(x.sum(), x, only_inputs=False)
torch.autograd.backward(x.sum(), grad_variables=torch.tensor(1.0))
model(torch.ones(2, 4)).backward()
"""


def test_tracebacks_and_warnings_show_no_frame_of_the_probe(scripts, record):
    script = scripts.write(TRAINING, FAILURES)
    bare, recorded = (
        record(script, probe=probe, until=lambda run: False).outputs[0] for probe in (False, True)
    )

    assert bare.count("Traceback") == 7
    assert len(re.findall(r"train\.py:\d+: FutureWarning", bare)) == 2
    assert recorded == bare
