"""Megatron-Core's GPT, schedules and optimizers, with their calls to CUDA redirected to the CPU.

This checks the adapter against Megatron's real code. It shows nothing about a GPU.
"""

import contextlib

import torch
import torch.distributed as dist
import witness
from torch.overrides import TorchFunctionMode

options = witness.options(tp=1, pp=1, precision="fp32", sharded=0, overlap=0)
OVERFLOW_STEP = 3


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def build():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    parallel_state.initialize_model_parallel(options.tp, options.pp)
    half = {"fp16": options.precision == "fp16", "bf16": options.precision == "bf16"}
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(options.precision, torch.float32)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=options.tp,
        pipeline_model_parallel_size=options.pp,
        use_cpu_initialization=True,
        deallocate_pipeline_outputs=options.pp > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
        **half,
    )
    torch.manual_seed(0)
    gpt = model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=64,
        max_sequence_length=8,
        share_embeddings_and_output_weights=True,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    if any(half.values()):
        model = Float16Module(config, model)
    sharding = {
        "use_distributed_optimizer": bool(options.sharded),
        "overlap_param_gather": bool(options.overlap),
    }
    model = DistributedDataParallel(config, DistributedDataParallelConfig(**sharding), model)
    scaling = {"initial_loss_scale": 2**8, "hysteresis": 1, "params_dtype": dtype}
    settings = OptimizerConfig(lr=0.01, min_lr=0.0, clip_grad=0.5, **half, **sharding, **scaling)
    optimizer = get_megatron_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    return gpt, model, optimizer


def forward(batches, model):
    tokens = next(batches)
    mask = torch.ones(1, 1, 8, 8).triu(1).bool()
    losses = model(tokens, torch.arange(8).expand_as(tokens), mask, labels=tokens.roll(-1, 1))
    return losses, lambda losses: (losses.float().mean(), {"loss": losses.float().mean().item()})


def train():
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    gpt, model, optimizer = build()
    rank = dist.get_rank()
    for step in range(1, witness.STEPS + 1):
        seed = 1000 * parallel_state.get_data_parallel_rank() + step
        tokens = torch.randint(64, (2, 2, 8), generator=torch.Generator().manual_seed(seed))
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(tokens),
            model=model,
            num_microbatches=2,
            seq_length=8,
            micro_batch_size=2,
        )
        if options.precision == "fp16" and step == OVERFLOW_STEP:
            next(gpt.parameters()).main_grad.fill_(float("inf"))
        if options.fault and (rank, step) == (witness.FAULT_RANK, witness.FAULT_STEP):
            norm = gpt.decoder.final_layernorm
            (gpt.output_layer.weight if options.fault == "untie" else norm.bias).main_grad += 0.1
        applied, norm, _ = optimizer.step()
        own = {"loss": sum(part["loss"] for part in losses) / 2} if losses else {}
        own |= {"grad_norm": norm} if applied else {}
        own |= {"overflow": not applied} if options.precision == "fp16" else {}
        witness.report(rank, step, **own)


dist.init_process_group("gloo")
with OnCpu():
    train()
dist.destroy_process_group()
