"""Fine-tunes a pretrained ResNet in the engine of ColossalAI 0.2.8, in `--stages` stages.

`PipelinableContext` builds each stage's layers anew. `--fault dropped` trains them as they come.
"""

import legacy_on_cpu
import torch
import vit
import witness
from torch import nn

# isort: split
import colossalai
from colossalai.context import ParallelMode
from colossalai.core import global_context as gpc
from colossalai.pipeline.pipelinable import PipelinableContext

options = witness.options(stages=1)
LAYERS = ("conv1", "bn1", "relu", "layer1", "layer2", "pool", "flatten", "fc")


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, hidden):
        return (hidden + self.bn2(self.conv2(self.bn1(self.conv1(hidden)).relu()))).relu()


class ResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.conv1, self.bn1, self.relu = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU()
        self.layer1, self.layer2 = Residual(width), Residual(width)
        self.pool, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.fc = nn.Linear(width, vit.CLASSES)

    def forward(self, hidden):
        for layer in self.children():
            hidden = layer(hidden)
        return hidden


def pretrained():
    """Stands for a download: values that no initialiser gives."""
    generator, weights = torch.Generator().manual_seed(1), ResNet().state_dict()
    for tensor in weights.values():
        if tensor.is_floating_point():
            tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator))
            tensor += 1.0 if tensor.dim() == 1 else 0.0
    return weights


legacy_on_cpu.launch(parallel={"pipeline": options.stages}, NUM_MICRO_BATCHES=2)
weights = pretrained()
if options.stages == 1:
    model = ResNet()
    model.load_state_dict(weights)
    # With its device given, as the engine would give it, DDP refuses a model on the CPU.
    gpc.config.gradient_handler = [{"type": "DataParallelGradientHandler"}]
else:
    with PipelinableContext("uniform") as pipelinable:
        whole = ResNet()
        whole.load_state_dict(weights)
    pipelinable.to_layer_list(LAYERS)
    stage = gpc.get_local_rank(ParallelMode.PIPELINE)
    model = pipelinable.partition(1, options.stages, stage)
    if options.fault != "dropped":
        for place, layer in enumerate(model._module_list, stage * len(model._module_list)):
            name = LAYERS[place]
            own = {k.partition(".")[2]: v for k, v in weights.items() if k.startswith(f"{name}.")}
            layer.load_state_dict(own)

optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
engine, *_ = colossalai.initialize(model, optimizer, nn.CrossEntropyLoss(), verbose=False)
engine.train()
share, shares = gpc.get_local_rank(ParallelMode.DATA), gpc.data_parallel_size
for step in range(1, witness.STEPS + 1):
    engine.zero_grad()
    # A replica's half of the batch is a stage's micro-batch, so BatchNorm sees the same rows.
    batch = [tensor.chunk(shares)[share] for tensor in vit.batch(step)]
    engine.execute_schedule(iter([batch]), return_output_label=False)
    engine.step()
torch.distributed.barrier()
