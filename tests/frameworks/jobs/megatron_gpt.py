"""Megatron-Core's GPT, schedules and optimizers, with their calls to CUDA redirected to the CPU.

This checks the adapter against Megatron's real code. It shows nothing about a GPU.
"""

import contextlib
import dataclasses

import torch
import torch.distributed as dist
import witness
from torch.overrides import TorchFunctionMode

options = witness.options(
    tp=1, pp=1, precision="fp32", sharded=0, overlap=0, sequence=0, overflow=3, plain=0
)
RATE, MAX_NORM, MICROBATCHES = 0.0003, 0.5, 4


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


def layer_norm(_, config, hidden_size, eps, **others):
    """Without apex, Megatron has none for sequence parallelism. This is marked as apex's is."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel and options.fault != "unmarked"
    return norm


def build():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, TransformerLayer
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    class SeededLayer(TransformerLayer):
        """It has the same weights on whichever stage it is built."""

        def __init__(self, *args, layer_number, **kwargs):
            torch.manual_seed(layer_number + parallel_state.get_pipeline_model_parallel_rank())
            super().__init__(*args, layer_number=layer_number, **kwargs)

    WrappedTorchNorm.__new__ = layer_norm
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
        sequence_parallel=bool(options.sequence),
        use_cpu_initialization=True,
        deallocate_pipeline_outputs=options.pp > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=None if options.fault == "unreduced" else finalize_model_grads,
        **half,
    )
    torch.manual_seed(0)
    return GPTModel(
        config,
        dataclasses.replace(get_gpt_layer_local_spec(), module=SeededLayer),
        vocab_size=64,
        max_sequence_length=8,
        share_embeddings_and_output_weights=True,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def distribute(gpt):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer.module import Float16Module

    config = gpt.config
    half = {"fp16": config.fp16, "bf16": config.bf16}
    model = Float16Module(config, gpt) if any(half.values()) else gpt
    sharding = {
        "use_distributed_optimizer": bool(options.sharded),
        "overlap_param_gather": bool(options.overlap),
    }
    model = DistributedDataParallel(config, DistributedDataParallelConfig(**sharding), model)
    scaling = {"initial_loss_scale": 2**8, "hysteresis": 1, "params_dtype": config.params_dtype}
    rule = {"lr": RATE, "min_lr": 0.0, "clip_grad": MAX_NORM, "weight_decay": 0.0}
    settings = OptimizerConfig(**rule, **half, **sharding, **scaling)
    optimizer = get_megatron_optimizer(settings, [model])
    if options.fault != "unscaled":
        config.grad_scale_func = optimizer.scale_loss
    return model, optimizer


def tokens_at(step):
    return torch.randint(64, (MICROBATCHES, 2, 8), generator=torch.Generator().manual_seed(step))


def forward(batches, model):
    tokens = next(batches)
    mask = torch.ones(1, 1, 8, 8).triu(1).bool()
    losses = model(tokens, torch.arange(8).expand_as(tokens), mask, labels=tokens.roll(-1, 1))
    return losses, lambda losses: (losses.float().mean(), {"loss": losses.float().mean().item()})


def train_plainly():
    """Its model alone, in one process with torch's optimizer."""
    gpt = build()
    optimizer = torch.optim.AdamW(gpt.parameters(), RATE, weight_decay=0.0)
    for step in range(1, witness.STEPS + 1):
        losses, _ = forward(iter([tokens_at(step).flatten(0, 1)]), gpt)
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(gpt.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()


def train():
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    gpt = build()
    if options.fault == "late_load":
        positions = gpt.embedding.position_embeddings.weight
        loaded = positions.detach().clone()
        torch.nn.init.normal_(positions, std=0.02)
    model, optimizer = distribute(gpt)
    if options.fault == "late_load":  # with no `reload_model_params`, the masters stay as they are
        positions.data.copy_(loaded)
    rank, replicas = dist.get_rank(), parallel_state.get_data_parallel_world_size()
    for step in range(1, witness.STEPS + 1):
        tokens = tokens_at(step).chunk(replicas)[parallel_state.get_data_parallel_rank()]
        if options.fault != "stale":
            model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(tokens),
            model=model,
            num_microbatches=len(tokens),
            seq_length=8,
            micro_batch_size=2,
        )
        if options.precision == "fp16" and step == options.overflow:
            next(gpt.parameters()).main_grad.fill_(float("inf"))
        is_due = (rank, step) == (witness.FAULT_RANK, witness.FAULT_STEP)
        if is_due and options.fault == "rate":
            optimizer.param_groups[0]["lr"] *= 2
        if is_due and options.fault in ("drift", "untie"):
            norm = gpt.decoder.final_layernorm
            (gpt.output_layer.weight if options.fault == "untie" else norm.bias).main_grad += 0.1
        applied, norm, _ = optimizer.step()
        own = {"loss": sum(part["loss"] for part in losses) / len(tokens)} if losses else {}
        own |= {"grad_norm": norm} if applied else {}
        own |= {"overflow": not applied} if options.precision == "fp16" else {}
        witness.report(rank, step, **own)


dist.init_process_group("gloo")
with OnCpu():
    train_plainly() if options.plain else train()
dist.destroy_process_group()
