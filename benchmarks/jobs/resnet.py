"""Fine-tunes microsoft/resnet-50 on crops of two photographs, whole or as a two-stage pipeline.

With `rebuilt`, the stages are constructed anew from the model's config, and lose its weights.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetForImageClassification

STEPS, BATCH, SIDE = 4, 4, 96
PALACE, DAISY = 698, 985  # ImageNet's classes


def crops() -> TensorDataset:
    photographs = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    corners = torch.randint(80, 320, (STEPS * BATCH, 2)).tolist()
    cut = [photographs[n % 2][:, y : y + SIDE, x : x + SIDE] for n, (y, x) in enumerate(corners)]
    labels = torch.tensor([PALACE, DAISY] * (len(cut) // 2))
    return TensorDataset((torch.stack(cut) / 255 - 0.45) / 0.225, labels)


def stage_of(model: ResNetForImageClassification, rank: int) -> nn.Module:
    resnet = model.resnet
    layers = [resnet.embedder, *resnet.encoder.stages, resnet.pooler, model.classifier]
    return nn.Sequential(*(layers[3:] if rank else layers[:3]))


def main(split: str) -> None:
    torch.manual_seed(0)
    loader = DataLoader(crops(), BATCH)
    whole = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    model: nn.Module = whole
    if split != "whole":
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        model = stage_of(type(whole)(whole.config) if split == "rebuilt" else whole, rank)
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=F.cross_entropy)
    model.eval()  # BatchNorm would take its statistics from each micro-batch
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    for images, labels in loader:
        optimizer.zero_grad()
        if split == "whole":
            F.cross_entropy(model(images).logits, labels).backward()
        elif rank:
            schedule.step(target=labels)
        else:
            schedule.step(images)
        optimizer.step()
    if split != "whole":
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
