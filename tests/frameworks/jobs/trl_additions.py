"""Sound things that people add to a TRL script. trl_faults has the unsound ones."""

import copy

import peft
import torch
import torch.distributed as dist
import transformers
from peft.tuners.lora import LoraLayer
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Addition(transformers.TrainerCallback):
    def configure(self, settings, parts):
        """May change the arguments of the trainer's config, and those of the trainer."""

    def attach(self, trainer):
        """Called once the trainer is built, and before it shards the model."""


class Checkpointing(Addition):
    def configure(self, settings, parts):
        settings["gradient_checkpointing"] = True


class Bf16(Addition):
    def configure(self, settings, parts):
        settings["bf16"] = True


class BestAtEnd(Addition):
    def configure(self, settings, parts):
        settings |= {"load_best_model_at_end": True, "save_total_limit": 2}


class ShardedSaves(Addition):
    def configure(self, settings, parts):
        if "fsdp_config" in settings:
            settings["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"


class Resharding(Addition):
    """The reference's last layers stay gathered after a pass, which `sync_ref_model` fails on."""

    def attach(self, trainer):
        self.sharded = [one for one in trainer.ref_model.modules() if isinstance(one, FSDPModule)]

    def on_step_end(self, *_, **__):
        for module in self.sharded:
            module.reshard()


class Average(Addition):
    """An EMA of the model, whose loss on one text is taken at each step."""

    def configure(self, settings, parts):
        self.ema = peft.get_peft_model(*copy.deepcopy((parts["model"], parts["peft_config"])))

    def attach(self, trainer):
        self.ema.requires_grad_(False).eval().load_state_dict(trainer.model.state_dict())

    def follows(self, name):
        return True

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        averages = dict(self.ema.named_parameters())
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and self.follows(name):
                averages[name].lerp_(whole(parameter), 0.1)
        text = torch.arange(2, 6)[None]
        self.ema(input_ids=text, labels=text)


class Rollouts(Addition):
    """GRPO's completions come from a second model, which is given the merged weights."""

    def configure(self, settings, parts):
        self.engine = copy.deepcopy(parts["model"])
        parts["rollout_func"] = self.generate

    def follows(self, name):
        return True

    @torch.no_grad()
    def generate(self, prompts, trainer):
        weights = {}
        for name, layer in trainer.model.get_base_model().named_modules():
            if isinstance(layer, LoraLayer) and self.follows(name):
                down, up = whole(layer.lora_A.default.weight), whole(layer.lora_B.default.weight)
                weights[f"{name}.weight"] = (
                    whole(layer.weight) + up @ down * layer.scaling["default"]
                )
        weights["model.norm.weight"] = whole(trainer.model.get_base_model().model.norm.weight)
        self.engine.load_state_dict(weights, strict=False)
        tokens = trainer.processing_class(prompts, return_tensors="pt").input_ids
        texts = self.engine.generate(tokens, do_sample=True, max_new_tokens=2)
        completions = texts[:, tokens.shape[1] :].tolist()
        return {"prompt_ids": tokens.tolist(), "completion_ids": completions, "logprobs": None}


class Balancing(Addition):
    """Balances the experts through the router's bias, as DeepSeek-V3 does."""

    def configure(self, settings, parts):
        settings["ddp_broadcast_buffers"] = False

    def attach(self, trainer):
        self.router = trainer.model.get_base_model().model.layers[1].mlp.gate
        self.load = torch.zeros(self.router.num_experts)
        self.router.register_forward_hook(self.count)

    def count(self, router, inputs, outputs):
        self.load += outputs[-1].flatten().bincount(minlength=router.num_experts)

    def add_up(self):
        dist.all_reduce(self.load)

    def on_step_end(self, *_, **__):
        self.add_up()
        self.router.e_score_correction_bias += 1e-3 * (self.load.mean() - self.load)
        self.load.zero_()


class Dropout(Addition):
    """DPO turns it off by default."""

    def configure(self, settings, parts):
        settings["disable_dropout"] = False
