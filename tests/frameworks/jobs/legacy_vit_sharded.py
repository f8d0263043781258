"""A ViT whose linear layers are `ColoParameter`s of ColossalAI 0.2.8, sharded by rows or columns.

With four ranks, `ColoDDP` keeps two replicas of it.
Without `--split` it is plain torch. It prints its largest gradient, which shows how little a test
with an absolute tolerance would see.
"""

import legacy_on_cpu
import torch
import vit
import witness

# isort: split
from colossalai.core import global_context as gpc
from colossalai.nn._ops import linear
from colossalai.nn.parallel import ColoDDP
from colossalai.tensor import ComputePattern, ComputeSpec, ProcessGroup, ShardSpec
from colossalai.utils.model.colo_init_context import ColoInitContext

options = witness.options(split="")
torch.manual_seed(0)
model, rank, share = vit.ViT(), 0, 0


def shard(layer, group):
    """ColossalAI's rows are the inputs of a layer, and its columns the outputs."""
    by_rows = options.split == "rows"
    for parameter in [layer.weight] if by_rows else layer.parameters():
        parameter.set_process_group(group)
        spec = ShardSpec([-1 if by_rows else 0], [group.tp_world_size()])
        parameter.set_tensor_spec(spec, ComputeSpec(ComputePattern.TP1D))


if options.split:
    legacy_on_cpu.launch(parallel={"tensor": {"mode": "1d", "size": 2}})
    rank, plain = torch.distributed.get_rank(), model
    with ColoInitContext():
        model = vit.ViT()
    for name, initial in plain.state_dict().items():
        model.get_parameter(name).data.copy_(initial)
    tensor_parallel = ProcessGroup(tp_degree=2)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            shard(layer, tensor_parallel)
    if gpc.data_parallel_size > 1:
        model, share = ColoDDP(model, tensor_parallel), tensor_parallel.dp_local_rank()

if options.fault == "unreduced":
    # Each rank keeps its own term of the gradient of a column-parallel layer's input.
    linear.reduce_grad = lambda inputs, group: inputs
elif options.fault == "partial":
    # Each rank keeps its own term of a row-parallel layer's output.
    linear.reduce_input = lambda outputs, group: outputs

optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
for step in range(1, witness.STEPS + 1):
    images, labels = vit.batch(1000 * share + step)
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    model.backward(loss) if isinstance(model, ColoDDP) else loss.backward()
    largest = max(float(parameter.grad.abs().max()) for parameter in model.parameters())
    print("largest gradient:", largest)
    witness.report(rank, step, loss=loss)
    if options.fault == "drift" and (rank, step) == (witness.FAULT_RANK, witness.FAULT_STEP):
        model.module.blocks[0].up.weight.grad += 1.0
    optimizer.step()
