import json

from tests.cuda.test_cost import FORCED, QUICK
from tracker.runners.probe import events

COMPILES = """
import json, torch
from tracker.runners.probe.gpu_kernels import kernels
from tracker.runners.probe.projections.change import Change

for seed, count in (1, 1), (16, 16):
    tensors = [torch.empty(seed << 12, device="cuda")] * count
    Change(tensors, seed).norms(tensors)
kernel = kernels.project_spans
built = kernel.device_caches[0][0] if hasattr(kernel, "device_caches") else kernel.cache[0]
print(json.dumps([binary.asm["ptx"] for binary in built.values()]))
"""


def test_the_projection_is_built_once_and_adds_in_float64(gpu):
    (built,) = json.loads(gpu.execute([gpu.python, "-c", COMPILES], **FORCED))
    assert "add.f64" in built


def test_norms_add_launches_to_one_step_in_eight_and_histograms_add_no_wait(gpu, tmp_path):
    def counts():
        path = tmp_path / "counts"
        steps = dict(enumerate(map(json.loads, path.read_text().splitlines()), 36))
        path.unlink()
        return steps

    variables = QUICK | FORCED | {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}
    gpu.tracked("norms.py", TRACKER_OFF="gradient_norms,update_norms", **variables)
    without = counts()
    outcome = gpu.tracked("norms.py watch", **variables)
    more = {}
    for step, own in counts().items():
        assert own["syncs"] == without[step]["syncs"]
        more[step] = own["launches"] - without[step]["launches"]
    print(more)  # for docs/gpus.md: run with -rP
    assert [step for step, launches in more.items() if launches] == [40, 42] and more[40] <= 8
    updated = [step.step for step in outcome.logs.events(events.StepEvent) if step.update_norms]
    assert updated == [*range(1, 33), 40]
