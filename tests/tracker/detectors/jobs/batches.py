"""Ranks that read the same batches, by mistake or to sample from them."""

import torch
import torch.distributed as dist
from loop import batch, ddp, main, network, rank, train
from torch import nn


def _shared(loss_of, dropout=0.0, own_seed=True):
    model = ddp(nn.Sequential(network(), nn.Dropout(dropout)))
    examples = torch.cat([batch(step, 0)[0] for step in range(24)])
    batches = iter(torch.utils.data.DataLoader(examples, 16))
    torch.manual_seed(rank() * own_seed)
    train(model, steps=12, loss=lambda model, step: loss_of(model, next(batches)))


def regression_with_dropout():
    _shared(lambda model, inputs: (model(inputs) - inputs[:, :4]).square().mean(), dropout=0.1)


def _policy_gradient(model, prompts):
    answers = torch.distributions.Categorical(logits=model(prompts))
    completions = answers.sample((4,))
    rewards = (completions == prompts[:, :4].argmax(1)).float()
    dist.all_reduce(mean := rewards.mean(0) / dist.get_world_size())
    return -((rewards - mean) * answers.log_prob(completions)).mean()


def own_completions():
    _shared(_policy_gradient)


def same_completions():
    _shared(_policy_gradient, own_seed=False)


def own_completions_as_labels():
    def loss(model, prompts):
        logits = model(prompts)
        return nn.functional.cross_entropy(logits, logits.softmax(1).multinomial(1)[:, 0])

    _shared(loss)


main(globals())
