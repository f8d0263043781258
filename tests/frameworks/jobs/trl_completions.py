"""GRPO with its completions logged, in both of TRL's ways. It never imports tracker."""

import sys

import datasets
import transformers
import trl

model, *flags = sys.argv[1:]
parser = transformers.HfArgumentParser(trl.GRPOConfig)
(settings,) = parser.parse_args_into_dataclasses(
    [
        *("--output_dir=out", "--use_cpu", "--bf16=false", "--max_steps=2", "--logging_steps=1"),
        *("--per_device_train_batch_size=2", "--num_generations=2", "--max_completion_length=2"),
        *("--log_completions", "--save_strategy=no", "--run_name=grpo", *flags),
    ]
)


def length(completions, **_):
    return [float(len(text)) for text in completions]


prompts = datasets.Dataset.from_dict({"prompt": ["w2 w3", "w4 w5"]})
trainer = trl.GRPOTrainer(model, length, settings, prompts, eval_dataset=prompts)
short = transformers.GenerationConfig(max_new_tokens=2)
trainer.add_callback(trl.LogCompletionsCallback(trainer, short, freq=2))
asked = list(settings.report_to)
trainer.train()
assert settings.report_to == asked
