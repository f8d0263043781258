"""The tagger under DeepSpeed's engine or its pipeline engine, with accumulation and clipping."""

import deepspeed
import tagger
import torch
import witness
from deepspeed.pipe import PipelineModule, TiedLayerSpec

options = witness.options(
    stage=0, precision="fp32", offload=0, stages=1, frozen=0, steps=witness.STEPS
)
ACCUMULATED = 2


def pipeline(model):
    return PipelineModule(
        [
            TiedLayerSpec("words", Words, model),
            *model.blocks,
            TiedLayerSpec("words", Words, model, forward_fn=lambda own, x: x @ own.weight.T),
        ],
        num_stages=options.stages,
        loss_fn=tagger.loss_of,
        partition_method="uniform",
    )


class Words(torch.nn.Embedding):
    def __init__(self, model):
        super().__init__(tagger.WORDS, tagger.WIDTH, _weight=model.words.weight.detach())


# DeepSpeed refuses fp16 on a CPU that is slow at it.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
# Its all-reduce through shared memory takes minutes to compile, and waits by spinning.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = tagger.Tagger(seed=int(options.fault == "late_load"))
model.blocks[0].down.requires_grad_(not options.frozen)
trained = pipeline(model) if options.stages > 1 else model
if options.stages > 1 and options.precision == "fp32" and options.fault != "first_stage_norm":
    # In float32, clipping takes the first stage's norm alone, unless the others' are marked so.
    for name, parameter in trained.named_parameters():
        parameter.model_parallel = "tied" not in name
ranks = torch.distributed.get_world_size() // options.stages
zero = {
    "stage": options.stage,
    "stage3_param_persistence_threshold": 20,
    "sub_group_size": 300,
    "round_robin_gradients": True,
    "reduce_bucket_size": 1000,
    "allgather_bucket_size": 1000,
}
if options.offload:
    zero["offload_optimizer"] = {"device": "cpu"}
config = {
    "train_micro_batch_size_per_gpu": tagger.BATCH // ranks // ACCUMULATED,
    "gradient_accumulation_steps": ACCUMULATED,
    "gradient_clipping": 0.0 if options.fault == "unclipped" else tagger.MAX_NORM,
    "zero_optimization": zero,
    "zero_force_ds_cpu_optimizer": False,
    "bf16": {"enabled": options.precision == "bf16"},
    "fp16": {"enabled": options.precision == "fp16", "initial_scale_power": 8},
}
optimizer = torch.optim.AdamW(tagger.groups(trained), lr=0.003)
engine, *_ = deepspeed.initialize(model=trained, optimizer=optimizer, config=config)
if options.fault != "primed" and not options.stage:
    # Without ZeRO, half precision begins with a step on zero gradients, which Adam counts.
    optimizer.state.clear()
if options.fault == "late_load":  # the master weights have been made, and stay as they are
    model.load_state_dict(tagger.Tagger().state_dict())

for step in range(1, options.steps + 1):
    tagger.plant(options.fault, model, step)
    if options.fault == "rate" and (engine.global_rank, step) == (
        witness.FAULT_RANK,
        witness.FAULT_STEP,
    ):
        optimizer.param_groups[0]["lr"] = 0.006
    if options.fault == "untie":
        trained.tied_comms.clear()
    if options.stages > 1:
        rank = engine.grid.get_data_parallel_rank()
        engine.train_batch(iter(tagger.batches(step, rank, ranks, ACCUMULATED)))
        continue
    for tokens, labels in tagger.batches(step, engine.global_rank, ranks, ACCUMULATED):
        loss = tagger.loss_of(engine(tokens), labels)
        if options.fault == "empty" and step >= witness.FAULT_STEP:
            loss = 0 * loss
        if (options.stage, options.precision) == (0, "fp16") and options.fault != "unscaled":
            # Without ZeRO, it divides the gradients by a scale that it never gave to the loss.
            loss = loss * engine.optimizer.loss_scale
        # DeepSpeed divides by the accumulation steps itself.
        engine.backward(loss / ACCUMULATED if options.fault == "divided_twice" else loss)
        engine.step()
