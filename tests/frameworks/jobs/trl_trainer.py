"""TRL's SFT, DPO or GRPO with LoRA, under DDP or FSDP2.

`--add` lists classes of trl_additions, and `--fault` those of trl_faults.
"""

import random

import datasets
import peft
import transformers
import trl
import trl_additions
import trl_faults
import trl_on_cpu  # noqa: F401
from witness import options, report

OPTIONS = options(
    trainer="sft",
    strategy="ddp",
    base="",
    steps=24,
    stop=0,  # the step after which the job is preempted
    resume="",
    accumulate=1,
    save=0,  # steps between evaluations, each with a checkpoint
    reference="adapter",  # or "model", or "synced", which TRL allows only without PEFT
    add="",
)
EXAMPLES = 16 if OPTIONS.trainer == "grpo" else 48


def text(rng, words):
    return "".join(f" w{rng.randrange(2, 200)}" for _ in range(words))


def examples(count):
    rng = random.Random(count)
    answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[OPTIONS.trainer]
    rows = [
        {"prompt": text(rng, 4)} | {key: text(rng, rng.randint(2, 4)) for key in answers}
        for _ in range(count)
    ]
    return datasets.Dataset.from_list(rows)


def low_words(completion_ids, **_):
    return [-sum(tokens) / 8192 for tokens in completion_ids]


class Witness(transformers.TrainerCallback):
    """Writes down what the Trainer logs, which is the mean over the ranks."""

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            own = {"grad_norm": logs["grad_norm"], "lr": logs["learning_rate"]}
            report(args.process_index, state.global_step, mean_loss=logs["loss"], **own)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == OPTIONS.stop


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(OPTIONS.base)


datasets.disable_progress_bars()
transformers.set_seed(0)
settings = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "max_steps": OPTIONS.steps,
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": OPTIONS.accumulate,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}
if OPTIONS.save:
    settings |= {"eval_strategy": "steps", "save_strategy": "steps"}
    settings |= {"eval_steps": OPTIONS.save, "save_steps": OPTIONS.save}
if OPTIONS.strategy == "fsdp2":
    settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
parts = {"model": load(), "train_dataset": examples(EXAMPLES), "eval_dataset": examples(4)}
parts["processing_class"] = transformers.AutoTokenizer.from_pretrained(OPTIONS.base)
if OPTIONS.reference == "synced":
    settings |= {"sync_ref_model": True, "ref_model_sync_steps": 4}
else:
    layers = ["q_proj", "v_proj"] + ["up_proj"] * OPTIONS.base.endswith("dense")
    parts["peft_config"] = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules=layers, task_type="CAUSAL_LM"
    )
if OPTIONS.reference == "model":
    parts["ref_model"] = load()
if OPTIONS.trainer == "grpo":
    settings |= {"num_generations": 4, "max_completion_length": 2, "beta": 0.04}
    settings |= {"num_iterations": 2}
    parts["reward_funcs"] = low_words

name = OPTIONS.trainer.upper()
additions = [getattr(trl_additions, one)() for one in OPTIONS.add.split(",") if one]
additions += [getattr(trl_faults, one)() for one in OPTIONS.fault.split(",") if one]
for addition in additions:
    addition.configure(settings, parts)
trainer = getattr(trl, f"{name}Trainer")(
    args=getattr(trl, f"{name}Config")(**settings), callbacks=[Witness(), *additions], **parts
)
for addition in additions:
    addition.attach(trainer)
trainer.train(resume_from_checkpoint=OPTIONS.resume or None)
trainer.save_model()
