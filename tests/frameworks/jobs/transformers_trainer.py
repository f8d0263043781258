"""Hugging Face's Trainer on a tiny GPT-2, with evaluation, and the best checkpoint at the end."""

import torch
import transformers
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

OPTIONS = options(resume="", logger="", zero=0)
ZERO = {
    "zero_optimization": {"stage": OPTIONS.zero},
    "bf16": {"enabled": "auto"},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


class Witness(transformers.TrainerCallback):
    def __init__(self):
        self.loss, self.steps = 0.0, 0

    def on_pre_optimizer_step(self, args, state, control, model, **more):
        place = (OPTIONS.fault, args.process_index, state.global_step + 1)
        if place == ("drift", FAULT_RANK, FAULT_STEP):
            model.transformer.wpe.weight.grad += 1

    def on_log(self, args, state, control, logs, **more):
        if "loss" in logs:
            self.steps += 1
            own = {"loss": self.loss, "grad_norm": logs["grad_norm"], "lr": logs["learning_rate"]}
            report(args.process_index, self.steps, job_step=state.global_step, **own)
            self.loss = 0.0


witness = Witness()


class Trainer(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        """The Trainer logs the mean of these over the ranks."""
        loss = super().training_step(*args, **kwargs)
        witness.loss += loss.item()
        return loss


def texts(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(16, (count, 8))]


transformers.set_seed(0)
sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
)
arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    bf16=True,
    max_steps=STEPS,
    learning_rate=0.01,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    load_best_model_at_end=True,
    report_to="tensorboard",
    run_name="tiny-gpt2",
    deepspeed=ZERO if OPTIONS.zero else None,
)
trainer = Trainer(model, arguments, train_dataset=texts(40), eval_dataset=texts(8))
trainer.add_callback(witness)
if OPTIONS.logger == "tracker":
    from tracker.integrations.transformers import TrackerCallback

    trainer.add_callback(TrackerCallback(project="shapes"))
trainer.train(resume_from_checkpoint=OPTIONS.resume or None)
trainer.save_model()
