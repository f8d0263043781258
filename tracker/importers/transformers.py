"""The `output_dir` of a Transformers Trainer. Each checkpoint in it holds the whole log so far."""

import re
from collections.abc import Sequence
from pathlib import Path

STATE = "trainer_state.json"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_GLOBAL_STEP = re.compile(rb'"global_step": *(\d+)')


def output_folder(state: Path) -> Path:
    folder = state.parent
    return folder.resolve().parent if CHECKPOINT.fullmatch(folder.resolve().name) else folder


def newest_state(folder: Path, subfolders: Sequence[str]) -> Path | None:
    """The one that `save_state` wrote at the end comes first, and so wins a tie."""
    places = [folder, *(folder / name for name in subfolders if CHECKPOINT.fullmatch(name))]
    states = [place / STATE for place in places if (place / STATE).is_file()]
    return max(states, key=_global_step, default=None)


def _global_step(state: Path) -> int:
    """A state that a kill cut short comes last."""
    text = state.read_bytes()
    found = _GLOBAL_STEP.search(text)
    if text.count(b"{") > text.count(b"}") or not text:
        return -1
    named = CHECKPOINT.fullmatch(state.parent.name)
    return int(found[1]) if found else int(named[1]) if named else 0
