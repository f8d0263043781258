"""Real ranks with a parameter whose values are in inner tensors, as Float8's are."""

import pytest

JOB = """
import sys, torch, torch.distributed as dist

class Packed(torch.Tensor):
    def __new__(cls, **inner):
        return torch.Tensor._make_wrapper_subclass(cls, (8, 16), dtype=torch.float32)

    def __init__(self, **inner):
        self.inner = inner
        vars(self).update(inner)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        assert function is torch.ops.aten.detach.default, function
        return cls(**args[0].inner)

if sys.argv[1] != "opaque":
    Packed.__tensor_flatten__ = lambda self: (list(self.inner), None)

dist.init_process_group("gloo")
torch.manual_seed(0)
model, values = torch.nn.Linear(16, 4), torch.randn(8, 16)
inner = {"_tensor": values, "_precomputed_scale": torch.ones(()) + dist.get_rank()}
if sys.argv[1] != "wrapped":
    inner = {"_data": values.to(torch.float8_e4m3fn), "_scale": torch.ones(8)}
model.base = torch.nn.Parameter(Packed(**inner), requires_grad=False)
optimizer = torch.optim.SGD([model.weight, model.bias], lr=0.01)
for step in range(1, 9):
    optimizer.zero_grad()
    model(torch.randn(8, 16) + dist.get_rank()).square().mean().backward()
    for parameter in (model.weight, model.bias):
        dist.all_reduce(parameter.grad)
    if (dist.get_rank(), step) == (2, 5) and sys.argv[2] in inner:
        inner[sys.argv[2]].view(-1).view(torch.uint8)[0] ^= 1
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture
def job(record, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    settings = {"copies": ["*"]}
    return lambda *arguments: record(tmp_path / "job.py", *arguments, ranks=3, settings=settings)


@pytest.mark.parametrize(
    ("kind", "part"), [("wrapped", "_tensor"), ("quantised", "_data"), ("quantised", "_scale")]
)
def test_one_bit_of_any_inner_tensor_is_noticed(job, kind, part):
    run = job(kind, part)
    (found,) = run.alarms
    assert (found.kind, found.step, found.ranks) == ("replica_desync", 5, (2,))
    assert found.parameters == ("base",)
    assert run.events("parameters")[0].rows[2].shape == [8, 16]
    assert run.assessment.coverage.not_checked == []


def test_one_that_shows_no_inner_tensors_is_not_said_to_be_checked(job):
    coverage = job("opaque", "_data").assessment.coverage
    assert (coverage.parameters, coverage.parameters_compared) == (3, 2)
    assert coverage.not_checked == ["base: a tensor subclass that shows no inner tensors."]
