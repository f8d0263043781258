"""Training in eval mode, validation in train mode, and their healthy look-alikes."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from loop import CLASSES, FEATURES, WIDTH, batch, ddp, loss_of, main, network, train
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 36


def _model():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(WIDTH, CLASSES)))


class FunctionalDropout(nn.Linear):
    def forward(self, inputs):
        return super().forward(F.dropout(inputs, 0.1, self.training))


@torch.inference_mode()
def _score(model, batches=3):
    return [loss_of(model, 1000 + number) for number in range(batches)]


def _validate(model):
    model.eval()
    _score(model)


def _every(period, model, *actions, steps=STEPS, **options):
    def after(step):
        for action in actions if step % period == 0 else ():
            action(model)

    train(model, steps=steps, after=after, **options)


def _back(model):
    model.train()


def never_back_in_train_mode():
    _every(10, FunctionalDropout(FEATURES, CLASSES), _validate)


def only_the_head_put_back():
    def put_back(model):
        model.training = True
        model.head.train()

    _every(10, _model(), _validate, put_back)


def validated_in_train_mode():
    _every(10, ddp(_model()), _score)


def validated_on_one_batch_and_at_the_end():
    _every(18, _model(), lambda model: _score(model, batches=1))


def compiled_and_left_in_eval_mode():
    _every(10, torch.compile(_model(), backend="eager", fullgraph=True), _validate)


def validated_rightly():
    _every(10, ddp(_model()), _validate, _back)


def batch_norm_frozen_late():
    _every(10, _model(), _validate, _back, lambda model: model.body[1].eval())


def batch_norm_left_out():
    model = _model()
    matrices = [*model.body[0].parameters(), *model.head.parameters()]
    train(model, torch.optim.Adam(matrices), STEPS)


def body_unfrozen_without_batch_norm():
    def unfreeze(model):
        model.body.requires_grad_()
        optimizer.add_param_group({"params": model.body[0].parameters()})

    model = _model()
    model.body.requires_grad_(False)
    optimizer = torch.optim.Adam(model.head.parameters())
    _every(20, model, unfreeze, optimizer=optimizer)


def body_put_in_eval_mode_late():
    _every(10, _model(), _validate, _back, lambda model: model.body.eval())


def nothing_goes_by_the_mode():
    _every(10, network(), _validate)


def in_eval_mode_from_the_start():
    _every(10, _model().eval(), _validate)


def generation_between_updates():
    _every(1, _model(), _validate, _back)


def statistics_estimated_anew():
    loader = [batch(number) for number in range(4)]
    _every(10, _model(), lambda model: torch.optim.swa_utils.update_bn(loader, model))


def pseudo_labels_from_midway():
    model = _model()
    train(model, steps=STEPS, after=lambda step: step > 12 and _score(model, batches=1))


def checkpointed_with_uneven_accumulation():
    def one(model, step):
        inputs, labels = batch(step)
        outputs = checkpoint(model, inputs.requires_grad_(), use_reentrant=True)
        return F.cross_entropy(outputs, labels)

    def loss(model, step):
        if step % 10 == 0:
            one(model, step + 100).backward()
        return one(model, step)

    train(_model(), steps=STEPS, loss=loss)


def rollouts_in_train_mode():
    model = _model()
    _score(model, batches=12)
    _every(8, model, lambda model: _score(model, batches=12))


def validated_in_train_mode_from_the_start():
    model = _model()
    _score(model)
    _every(15, model, _score)


def _first_used_after_eval(convert):
    """The call of `eval` starts a watch, which is still on when the model is converted."""
    model = _model()
    optimizer = train(model, steps=3)
    inputs = batch(0)[0]
    model.eval()
    assert nn.Module._compiled_call_impl is not None
    assert torch.allclose(convert(model, inputs)(inputs), model(inputs))
    train(model.train(), optimizer, steps=3)


def scripted_and_traced_after_eval():
    _first_used_after_eval(lambda model, inputs: torch.jit.script(model))
    _first_used_after_eval(lambda model, inputs: torch.jit.trace(model, inputs))
    _first_used_after_eval(lambda model, inputs: torch.fx.symbolic_trace(model))


def compiled_and_run_after_eval():
    _first_used_after_eval(
        lambda model, _: torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    )


def exported_after_eval():
    _first_used_after_eval(lambda model, x: torch.export.export(model, (x,), strict=True).module())


def samples_of_a_gan():
    generator, critic = _model(), nn.Linear(CLASSES, 1)
    optimizers = [torch.optim.Adam(one.parameters()) for one in (generator, critic)]
    for step in range(1, STEPS + 1):
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            (sign * critic(generator(batch(step)[0])).square().mean()).backward()
            optimizer.step()
        if step % 10 == 0:
            _score(generator, batches=1)


if __name__ == "__main__":
    main(globals())
