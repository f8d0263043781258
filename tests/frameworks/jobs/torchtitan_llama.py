"""torchtitan's own trainer and debug Llama, on data and a tokenizer that are made here.

torchtitan insists on a GPU. So it is told that its device is the CPU, with no memory to report;
it gets its own plain attention, since FlexAttention has no backward pass there; and FSDP reduces by
a plain sum, the only way that gloo has.
"""

import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

RANK = int(os.environ["RANK"])
WORDS = [f"w{number}" for number in range(50)]
given = options(replicas=1, shards=1, tp=1)

if not hasattr(torch.distributed, "set_timeout"):  # its name after torch 2.13
    torch.distributed.set_timeout = torch.distributed.distributed_c10d._set_pg_timeout
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    set_device=lambda device: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
    synchronize=lambda: None,
)

from torchtitan import train, trainer  # noqa: E402
from torchtitan.components.metrics import MetricsProcessor  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.llama3.parallelize import parallelize_llama  # noqa: E402


def make_assets(home):
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (home / "data").mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(home / "tokenizer.json"))
    (home / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    choose = random.Random(0).choices
    texts = (json.dumps({"text": " ".join(choose(WORDS, k=12))}) for _ in range(400))
    (home / "data" / "train.jsonl").write_text("\n".join(texts))


def parallelize_for_gloo(*args, **kwargs):
    model = parallelize_llama(*args, **kwargs)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
    return model


def small():
    config, home = llama3_debugmodel(), Path(f"assets-{RANK}").absolute()
    make_assets(home)
    config.hf_assets_path, config.dataloader.dataset_path = str(home), str(home / "data")
    config.model_spec.parallelize_fn = parallelize_for_gloo
    del config.model_spec.model.layers[2:]
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    training, parallelism = config.training, config.parallelism
    training.steps, training.seq_len, training.local_batch_size = STEPS, 16, 2
    training.global_batch_size = 4 * given.replicas * given.shards  # two batches to a step
    training.mixed_precision_param, training.disable_cuda_graphs = "float32", True
    parallelism.data_parallel_replicate_degree = given.replicas
    parallelism.data_parallel_shard_degree = given.shards
    parallelism.tensor_parallel_degree = given.tp
    parallelism.spmd_backend = "partial_dtensor"  # its default needs a torch after 2.13
    config.metrics.enable_tensorboard = given.shards > 1
    config.debug.seed = 0
    return config


def witnessed(processor, step, loss, _, grad_norm, extra_metrics, log=MetricsProcessor.log):
    log(processor, step, loss, _, grad_norm, extra_metrics)
    own = {
        "job_step": step,
        "grad_norm": grad_norm,
        "lr": next(v for k, v in extra_metrics.items() if k.startswith("lr")),
    }
    report(RANK, step, mean_loss=loss, **own)


def faulty(self, batches, train_step=trainer.Trainer.train_step):
    if (RANK, self.step) == (FAULT_RANK, FAULT_STEP):
        weight = self.model_parts[0].norm.weight.detach().to_local()
        weight += 0.01
    train_step(self, batches)


MetricsProcessor.log = witnessed
if given.fault:
    trainer.Trainer.train_step = faulty
sys.argv[1:] = ["--module", "__main__", "--config", "small"]
train.main()
