from tracker.compare.sketch import stored_records
from tracker.runners.probe import events

RANGES = """
import array, base64, torch
from tracker.runners.probe.device.plans import locate
from tracker.runners.probe.gpu_kernels import launches
from tracker.runners.probe.sketches import kernel, ranges

ranges.sketch = lambda blocks: kernel._packed(
    *launches.sketches(torch.device("cpu"), locate(list(blocks.values()))), None
)
for dtype in (torch.float32, torch.bfloat16):
    whole = torch.randn(40, 37, generator=torch.Generator().manual_seed(0)).to(dtype)
    parts = [ranges.Range(0, (40, 37), a, whole.view(-1)[a:b]) for a, b in ((0, 501), (501, 1480))]
    both = ranges.sketch_ranges(parts), kernel.sketch({0: whole})
    found, expected = (torch.tensor(array.array("f", base64.b64decode(one))) for one in both)
    print(float((found - expected).abs().max() / expected[1]))
"""


def test_under_the_interpreter_ranges_at_any_address_add_up_to_the_whole(gpu):
    errors = gpu.execute([gpu.python, "-c", RANGES], TRITON_INTERPRET="1").split()
    assert [float(error) < 1e-5 for error in errors] == [True, True]


def test_flat_shards_are_sketched_without_making_the_host_wait(gpu):
    outcome = gpu.tracked("flat_shards.py", 2)
    last = [step for step in outcome.logs.events(events.StepEvent) if step.step == 4]
    for packed in ([s.weight_sketches for s in last], [s.gradient_sketches for s in last]):
        # The ranks divide the first bias between them.
        assert sorted(sorted(stored_records(own)[0]) for own in packed) == [[0, 1], [1, 2, 3]]
