"""Updates that are skipped, poisoned, lost or repeated, and their healthy look-alikes."""

import copy

import torch
import torch.distributed as dist
from loop import average, batch, ddp, loss_of, main, network, rank, train
from torch import nn


def _scaled(model, steps=8, scale=2.0**10, loss=loss_of, before=None, checked=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        if before:
            before(step)
        scaler.unscale_(optimizer)
        if checked:
            checked(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"])
        scaler.step(optimizer)
        scaler.update()


def _overflow_late(model, at):
    def before(step):
        if (step, rank()) == at:
            model.module.head.bias.grad[0] = torch.inf

    return before


def overflow_after_the_all_reduce():
    model = ddp(network())
    _scaled(model, before=_overflow_late(model, at=(4, 2)))


def overflow_flag_shared():
    model = ddp(network())

    def share(flags):
        for flag in flags.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX)

    _scaled(model, before=_overflow_late(model, at=(4, 1)), checked=share)


def scale_set_by_rank():
    _scaled(ddp(network()), scale=2.0**9 if rank() == 1 else 2.0**10)


def _root_of_zero(where):
    def loss(model, step):
        inputs, labels = batch(step)
        outputs = model(inputs)
        spread = (outputs * (0 if where(step) else 1)).square().sum().sqrt()
        return nn.functional.cross_entropy(outputs, labels) + 0.01 * spread

    return loss


def gradient_not_finite():
    train(ddp(network()), loss=_root_of_zero(lambda step: (step, rank()) == (5, 1)))


def overflows_handled():
    _scaled(ddp(network()), loss=_root_of_zero(lambda step: step in (3, 4) and rank() == 1))


def first_scale_far_too_high():
    def loss(model, step):
        with torch.autocast("cpu", torch.float16):
            return loss_of(model, step)

    _scaled(ddp(network()), steps=24, scale=2.0**32, loss=loss)


def scale_collapses():
    _scaled(ddp(network()), steps=16, loss=_root_of_zero(lambda step: step >= 4 and rank() == 1))


def epsilon_too_small():
    model = network().half()
    model.head.bias.register_hook(torch.zeros_like)

    def loss(model, step):
        inputs, labels = batch(step)
        return nn.functional.cross_entropy(model(inputs.half()).float(), labels)

    train(model, loss=loss, steps=3)


def mask_held_as_a_parameter():
    model = network()
    model.mask = nn.Parameter(torch.full((4,), -torch.inf), requires_grad=False)
    train(ddp(model))


def outlier_batch():
    def loss(model, step):
        return loss_of(model, step) * (30 if (step, rank()) == (12, 1) else 1)

    train(ddp(network()), loss=loss, steps=14)


def optimizer_of_a_copy():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train(ddp(copy.deepcopy(model)), optimizer)


def second_optimizer_never_steps():
    model = network()
    body = torch.optim.Adam([*model.stem.parameters(), *model.norm.parameters()])
    head = torch.optim.SGD(model.head.parameters(), lr=0.1)
    train(ddp(model), body, after=lambda step: head.zero_grad())


def updates_below_rounding():
    model = network().bfloat16()

    def loss(model, step):
        inputs, labels = batch(step)
        return nn.functional.cross_entropy(model(inputs.bfloat16()), labels)

    train(ddp(model), torch.optim.SGD(model.parameters(), lr=1e-12), steps=12, loss=loss)


def frozen_then_unfrozen():
    model = network()
    model.stem.requires_grad_(False)
    optimizer = torch.optim.Adam([*model.norm.parameters(), *model.head.parameters()])

    def before(step):
        average(p.grad for p in model.parameters() if p.grad is not None)

    def after(step):
        if step == 5:
            optimizer.add_param_group({"params": model.stem.requires_grad_().parameters()})

    train(model, optimizer, steps=12, before=before, after=after)


def warm_up_and_a_group_at_rate_zero():
    model = network()
    groups = [{"params": model.stem.parameters(), "lr": 0.0}, {"params": model[1:].parameters()}]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, step - 4) / 10)
    train(ddp(model), optimizer, steps=14, after=lambda step: schedule.step())


def master_weights():
    model = network().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]

    def loss(model, step):
        model.zero_grad()
        inputs, labels = batch(step)
        return nn.functional.cross_entropy(model(inputs.bfloat16()), labels)

    def before(step):
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()

    def after(step):
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)

    train(ddp(model), torch.optim.Adam(masters, lr=0.01), 14, loss, before, after)


def master_gradients_overwritten():
    model = ddp(network())
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=0.01)
    for step in range(1, 9):
        model.zero_grad()
        loss_of(model, step).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.clone()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


def cleared_before_the_step():
    model = ddp(network())
    train(model, before=lambda step: model.zero_grad())


def head_cleared_before_the_step():
    model = ddp(network())
    train(model, before=lambda step: model.module.head.zero_grad())


def flat_loss_at_first():
    train(ddp(network()), loss=lambda model, step: loss_of(model, step) * (step > 5))


def zeroed_before_the_step():
    model = ddp(network())
    train(model, before=lambda step: model.zero_grad(set_to_none=False))


def _masked(masked, steps, reduction="sum"):
    model = network()

    def loss(model, step):
        inputs, labels = batch(step)
        labels = torch.full_like(labels, -100) if masked(step) else labels
        return nn.functional.cross_entropy(model(inputs), labels, reduction=reduction)

    def clip(step):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    train(model, torch.optim.AdamW(model.parameters()), steps, loss, before=clip)


def labels_all_masked():
    _masked(lambda step: True, 8)


def labels_run_out():
    _masked(lambda step: step > 10, 35)


def mean_over_no_labels():
    _masked(lambda step: True, 8, "mean")


def some_batches_without_labels():
    _masked(lambda step: step % 12 > 2, 45)


def rewards_all_equal():
    def loss(model, step):
        rewards = torch.ones(8)
        chosen = model(batch(step)[0]).log_softmax(1)[:, 0]
        return -((rewards - rewards.mean()) * chosen).mean()

    train(ddp(network()), loss=loss)


def one_rank_without_labels():
    train(ddp(network()), loss=lambda model, step: loss_of(model, step) * rank(), steps=25)


def hinge_is_met():
    def loss(model, step):
        inputs, labels = batch(1)
        return nn.functional.multi_margin_loss(model(inputs), labels)

    train(network(), loss=loss, steps=120)


def hinge_is_met_at_once():
    torch.manual_seed(0)
    inputs = torch.randn(8, 8)
    signs = (inputs @ torch.randn(8, 1)).sign()

    def loss(model, step):
        return (1 - signs * model(inputs)).relu().mean()

    model = nn.Linear(8, 1)
    train(model, torch.optim.SGD(model.parameters(), 1.0), loss=loss, steps=60)


def head_frozen_with_the_body():
    model = network()
    optimizer = torch.optim.Adam(model.head.parameters())
    model.requires_grad_(False).norm.requires_grad_(True)
    train(model, optimizer, after=lambda step: model.zero_grad())


def optimizer_of_an_unused_layer():
    model = network()
    model.act.spare = nn.Linear(3, 3)
    train(model, torch.optim.Adam(model.act.parameters()))


def _adversaries(steps_generator):
    torch.manual_seed(0)
    generator, critic = (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, n)) for n in (4, 1))
    forger, judge = (torch.optim.Adam(one.parameters()) for one in (generator, critic))
    for _ in range(12):
        for _ in range(2):
            judge.zero_grad()
            fake = generator(torch.randn(16, 4)).detach()
            (critic(fake).mean() - critic(torch.randn(16, 4) + 3).mean()).backward()
            judge.step()
        forger.zero_grad()
        (-critic(generator(torch.randn(16, 4))).mean() * torch.rand(())).backward()
        if steps_generator:
            forger.step()


def wasserstein_critic():
    _adversaries(steps_generator=True)


def generator_never_steps():
    _adversaries(steps_generator=False)


def layer_never_initialised():
    model = network()
    model.norm.bias.data.fill_(torch.nan)
    model.mask = nn.Parameter(torch.full((4,), -torch.inf), requires_grad=False)
    train(model, steps=3)


def rate_far_too_high():
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=50)
    train(model, optimizer, 12, lambda model, step: model(batch(step)[0]).square().mean())


def shards_not_cleared():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(1, 9):
        loss_of(model, step).backward()
        optimizer.step()


def teacher_with_gradients():
    student, teacher = ddp(network()), network(seed=1)

    def loss(model, step):
        inputs, _ = batch(step)
        return (model(inputs) - teacher(inputs)).square().mean()

    train(student, loss=loss)


def _two_optimizers(clear):
    model = network()
    wrapped = ddp(model)
    body = torch.optim.Adam(model[:2].parameters())
    head = torch.optim.SGD(model.head.parameters(), lr=0.1)
    for step in range(1, 7):
        for part in (0, 1):
            loss_of(wrapped, 2 * step + part).backward()
        body.step()
        head.step()
        body.zero_grad()
        clear(model.head)


def one_optimizer_not_cleared():
    _two_optimizers(clear=lambda head: None)


def cleared_through_data():
    _two_optimizers(clear=lambda head: [p.grad.data.zero_() for p in head.parameters()])


main(globals())
