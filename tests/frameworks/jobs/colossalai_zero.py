"""The tagger under ColossalAI's ZeRO plugin or, as `--stage 3`, its Gemini plugin."""

import booster_on_cpu
import colossalai
import tagger
import torch
import torch.distributed as dist
import witness
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin
from colossalai.nn.optimizer import HybridAdam

options = witness.options(stage=1, precision="bf16", replicas=1, overflow=0)
booster_on_cpu.allow_zero()
colossalai.launch_from_torch(seed=0, verbose=False)
rank, ranks = dist.get_rank(), dist.get_world_size()
model = tagger.Tagger(seed=int(options.fault == "late_load"))
settings = {"precision": options.precision, "initial_scale": 2**8, "hysteresis": 1}
settings |= {"extra_dp_size": options.replicas, "max_norm": tagger.MAX_NORM}
if options.fault == "unclipped":
    del settings["max_norm"]
if options.stage == 3:
    # Several chunks, whose shards end within parameters.
    chunks = {ranks // options.replicas: {"chunk_size": 700, "keep_gathered": False}}
    plugin = GeminiPlugin(chunks, enable_async_reduce=False, **settings)
    optimizer = HybridAdam(tagger.groups(model), lr=0.003)
else:
    plugin = LowLevelZeroPlugin(options.stage, **settings)
    optimizer = torch.optim.AdamW(tagger.groups(model), lr=0.003)
booster = Booster(plugin=plugin)
boosted, optimizer, *_ = booster.boost(model, optimizer)
if options.fault == "late_load":  # the master weights have been made, and stay as they are
    model.load_state_dict(tagger.Tagger().state_dict())

for step in range(1, witness.STEPS + 1):
    tagger.plant(options.fault, model, step)
    if options.fault == "rate" and (rank, step) == (witness.FAULT_RANK, witness.FAULT_STEP):
        optimizer.param_groups[0]["lr"] = 0.006
    ((tokens, labels),) = tagger.batches(step, rank, ranks)
    loss = tagger.loss_of(boosted(tokens), labels)
    loss = loss * 1e6 if step == options.overflow else loss
    booster.backward(loss, optimizer)
    optimizer.step()
    optimizer.zero_grad()
    scaled = {"overflow": step == options.overflow} if options.precision == "fp16" else {}
    witness.report(rank, step, loss=loss, **scaled)
collectives = dist.group.WORLD._get_sequence_number_for_group()
print(f"collectives: {collectives}, loss: {loss.item()}\n", end="", flush=True)
dist.barrier()
