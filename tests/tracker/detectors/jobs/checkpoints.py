"""Checkpoints that are not what was trained, resumes that lose something, and sound ones."""

import copy
import multiprocessing

import torch
import torch.distributed as dist
from loop import ddp, loss_of, main, network, rank, train


def _save(state, path):
    if rank() == 0:
        torch.save(state, path)
    dist.barrier()


def early_copy_saved():
    model = network()
    best = copy.deepcopy(model.state_dict())
    train(ddp(model))
    _save({"model": best}, "final.pt")


def initial_and_trained_saved():
    model = network()
    initial = copy.deepcopy(model.state_dict())
    _save(initial, "before.pt")
    wrapped = ddp(model)
    train(wrapped)
    _save(initial, "ticket.pt")
    _save(wrapped.state_dict(), "final.pt")


def _worker(path):
    model = network(seed=1)
    train(model)
    if path:
        torch.save(model.state_dict(), path)


def _driver(path):
    model = network(seed=2)
    worker = multiprocessing.get_context("fork").Process(target=_worker, args=(path,))
    worker.start()
    worker.join()
    if path:
        model.load_state_dict(torch.load(path))
    model.eval()
    return model


def driver_evaluates_its_own():
    _driver(None)


def driver_loads_the_result():
    torch.save(_driver("result.pt").state_dict(), "final.pt")


def _parts():
    model = network(seed=torch.initial_seed() + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    return {"model": ddp(model), "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def _run(parts, first):
    model, optimizer, scheduler, scaler = parts.values()
    for step in range(first, first + 4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


def _resume(forgotten=None, restore=lambda part, state: part.load_state_dict(state)):
    torch.manual_seed(0)
    parts = _parts()
    _run(parts, first=1)
    _save({name: part.state_dict() for name, part in parts.items()}, "state.pt")
    parts, saved = _parts(), torch.load("state.pt")
    for name, part in parts.items():
        if name != forgotten:
            restore(part, saved[name])
    _run(parts, first=5)


def resume():
    _resume()


def resume_without_optimizer():
    _resume("optimizer")


def resume_without_scheduler():
    _resume("scheduler")


def resume_without_scaler():
    _resume("scaler")


def resume_with_other_keys():
    def restore(part, state):
        if isinstance(part, torch.nn.Module):
            part.module.load_state_dict(state, strict=False)
        else:
            part.load_state_dict(state)

    _resume(restore=restore)


def _two_stages(first, second, warm_up=False):
    """Each stage is a learning rate and the layers that it trains."""
    for stage, (rate, layers) in enumerate((first, second)):
        model = network(seed=stage)
        if stage:
            model.load_state_dict(torch.load("stage.pt")["model"])
        model.requires_grad_(False)
        optimizer = torch.optim.Adam(model[layers].requires_grad_().parameters(), lr=rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: (n + (not warm_up)) / 4)
        train(model, optimizer, 4, after=lambda step, schedule=schedule: schedule.step())
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        torch.save({name: part.state_dict() for name, part in parts.items()}, "stage.pt")


def second_stage_at_a_lower_rate():
    _two_stages((0.01, slice(None)), (0.001, slice(None)), warm_up=True)


def second_stage_unfreezes():
    _two_stages((0.01, slice(3, None)), (0.01, slice(None)))


def resume_of_the_weights_alone():
    _two_stages((0.01, slice(None)), (0.01, slice(None)))


def teacher_loaded():
    _save(network(seed=5).state_dict(), "teacher.pt")
    teacher = network().requires_grad_(False)
    teacher.load_state_dict(torch.load("teacher.pt"))
    train(ddp(network()))


def pretrained_with_a_new_head():
    _save(network(seed=5).state_dict(), "pretrained.pt")
    model = network()
    model.load_state_dict(torch.load("pretrained.pt"))
    model.head.reset_parameters()
    train(ddp(model))


main(globals())
