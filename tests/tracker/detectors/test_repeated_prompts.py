"""A sampler that gives each prompt many times, so that an epoch's first batches hold only a few."""

import pytest

JOB = """
import sys
import torch

class RepeatSampler:
    def __init__(self, is_reseeded):
        self.generator, self.is_reseeded = torch.Generator(), is_reseeded

    def __iter__(self):
        if self.is_reseeded:
            self.generator.manual_seed(0)
        order = torch.randperm(200, generator=self.generator)
        return iter(order.repeat_interleave(16).tolist())

model = torch.nn.Embedding(200, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(range(200), 16, sampler=RepeatSampler("reseed" in sys.argv))
for epoch in range(2):
    for prompts in loader:
        optimizer.zero_grad()
        model(prompts).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("argument", "alarms"), [("reseed", [("repeated_data", 201)]), ("healthy", [])]
)
def test_four_prompts_of_many_show_whether_the_order_repeats(record, tmp_path, argument, alarms):
    (script := tmp_path / "job.py").write_text(JOB)

    run = record(script, argument)

    assert [(one.kind, one.step) for one in run.alarms] == alarms
