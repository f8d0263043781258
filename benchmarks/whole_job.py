"""What recording costs a whole fine-tuning job, from its launch to its exit."""

from benchmarks.results import Row
from benchmarks.training import Plan, step_times
from benchmarks.workspace import Workspace

_STEPS, _TOKENS = 100, 64


def distilgpt2(workspace: Workspace) -> list[Row]:
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    plan = Plan(turn=1, rounds=_STEPS, twin=False, with_ends=True)
    times = step_times(workspace, plan, "fine_tune", folder, "--tokens", _TOKENS)
    return [times.row(f"A whole job of {_STEPS} steps, distilgpt2, {_TOKENS} tokens a rank", 1.01)]
