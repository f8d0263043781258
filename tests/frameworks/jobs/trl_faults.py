"""Silent faults, as people bring them into a TRL script."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler
from trl_additions import Addition, Average, Balancing, Rollouts
from witness import FAULT_RANK, FAULT_STEP


def decoder(trainer):
    return trainer.model.get_base_model().model


class FusedMlp(Addition):
    """A faster MLP reads its layers' weights, and so passes their adapters by."""

    def attach(self, trainer):
        mlp = decoder(trainer).layers[0].mlp

        def forward(hidden):
            both = F.linear(hidden, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
            gate, up = both.chunk(2, -1)
            return mlp.down_proj(F.silu(gate) * up)

        mlp.forward = forward


class BothFactorsZero(Addition):
    """A layer's adapter is made to start with no effect, by zeroing all of it."""

    def attach(self, trainer):
        for name, parameter in decoder(trainer).layers[0].mlp.named_parameters():
            if "lora_" in name:
                torch.nn.init.zeros_(parameter)


class ReentrantLayer(Addition):
    """The first layer is checkpointed by hand, and its input comes from frozen embeddings."""

    def attach(self, trainer):
        layer = decoder(trainer).layers[0]
        forward = layer.forward
        layer.forward = lambda hidden, **more: checkpoint(
            functools.partial(forward, **more), hidden, use_reentrant=True
        )


class ShortSchedule(Addition):
    """The schedule is built for fewer steps than the job takes."""

    def attach(self, trainer):
        create = trainer.create_scheduler
        trainer.create_scheduler = lambda num_training_steps, **more: create(48, **more)


class CutOff(Addition):
    """The collator cuts each text to a length that its prompt fills."""

    def attach(self, trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {k: v[:, :4] for k, v in collate(rows).items()}


class EqualRewards(Addition):
    """The reward asks for a format that the model never writes."""

    def configure(self, settings, parts):
        def has_answer(completions, **_):
            return [float("<answer>" in completion) for completion in completions]

        parts["reward_funcs"] = has_answer


class OwnLoader(Addition):
    """The Trainer tells the epoch to Accelerate's loaders only."""

    def attach(self, trainer):
        rows, size = trainer.train_dataset, trainer.args.train_batch_size
        trainer.get_train_dataloader = lambda: DataLoader(
            rows, size, sampler=DistributedSampler(rows), collate_fn=trainer.data_collator
        )


class ReseededSampler(Addition):
    """GRPO's sampler is seeded anew in each epoch, so that the ranks agree on the order."""

    def attach(self, trainer):
        sampler = trainer._get_train_sampler()

        class Seeded(type(sampler)):
            def __iter__(self):
                self.generator.manual_seed(self.seed)
                return super().__iter__()

        sampler.__class__ = Seeded
        trainer._get_train_sampler = lambda *_: sampler


class OwnStep(Addition):
    """A training step without the Trainer's `model.train()`, which ends each evaluation."""

    def attach(self, trainer):
        def training_step(trainer, model, inputs, num_items_in_batch=None):
            inputs = trainer._prepare_inputs(inputs)
            loss = trainer.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            trainer.accelerator.backward(loss)
            return loss.detach()

        transformers.Trainer.training_step = training_step
        trainer.model.train()


class Snapshots(Addition):
    """Every step's weights are kept, to average the last few."""

    def attach(self, trainer):
        self.kept = []

    def on_step_end(self, args, state, control, model, **_):
        self.kept.append([parameter.detach().clone() for parameter in model.parameters()])


class UnsavedNorm(Addition):
    """The last norm is unfrozen by hand, and not through `modules_to_save`."""

    def attach(self, trainer):
        decoder(trainer).norm.requires_grad_(True)


class AverageOfAdapters(Average):
    """It leaves out whatever else is trained."""

    def follows(self, name):
        return "lora_" in name


class RolloutsWithoutValues(Rollouts):
    """The sync's list of layers is older than the adapter's."""

    def follows(self, name):
        return name.endswith(("q_proj", "up_proj"))


class PrefixedSync(Addition):
    """TRL refuses `sync_ref_model` with PEFT. By hand, no key matches: PEFT's have a prefix."""

    def attach(self, trainer):
        self.reference = trainer.ref_model

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step % 4 == 0:
            self.reference.load_state_dict(model.state_dict(), strict=False)


class NoDataSkip(Addition):
    """Skipping the batches that were already trained on is slow, so it is turned off."""

    def configure(self, settings, parts):
        settings["ignore_data_skip"] = True


class InitAtBegin(Addition):
    """A callback initialises an adapter as training begins, and so after a resume too."""

    def attach(self, trainer):
        self.layer = decoder(trainer).layers[1].self_attn.q_proj

    def on_train_begin(self, *_, **__):
        torch.nn.init.zeros_(self.layer.lora_B.default.weight)


class LostScheduler(Addition):
    """A file was not copied. Without it, the Trainer silently skips the optimizer's too."""

    def on_train_end(self, *_, **__):
        for saved in Path("out").glob("checkpoint-*/scheduler.pt"):
            saved.unlink(missing_ok=True)


class LocalBalancing(Balancing):
    """Each rank goes by its own tokens."""

    def add_up(self):
        pass


class LocalReset(Addition):
    """A rank clears Adam's momentum after a spike in its own loss."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        if (args.process_index, state.global_step + 1) == (FAULT_RANK, FAULT_STEP):
            for moments in optimizer.state.values():
                moments["exp_avg"].zero_()
