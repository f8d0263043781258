"""Which folders of TensorBoard event files make one run."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tracker.importers import tensorboard
from tracker.importers.records import SPLITS
from tracker.importers.tensorboard import Part

_LOOK = 1000  # values read of a folder to tell what wrote it
_TIMESTAMP = re.compile(r"\d{9,}(\.\d+)?")  # the name that `add_hparams` gives by default


def grouped(folders: Mapping[Path, Sequence[Path]]) -> dict[Path, list[Part]]:
    """From the event files in each folder to the parts of each run, by the run's folder."""
    runs: dict[Path, list[Part]] = {}
    trials: dict[Path, list[Path]] = defaultdict(list)
    for folder, files in sorted(folders.items()):
        writer = next((parent for parent in folder.parents if parent in runs), None)
        if writer and (key := _line_of_chart(folder.relative_to(writer), files)):
            runs[writer].append(Part(files, key))
            continue
        runs[folder] = [Part(files)]
        if writer and _is_trial(files):
            trials[writer].append(folder)
    for writer, (trial, *others) in trials.items():
        has_own = any(tensorboard.holds_values(part.files) for part in runs[writer])
        if not others and (has_own or _TIMESTAMP.fullmatch(trial.name)):
            runs[writer].append(Part(runs.pop(trial)[0].files, is_result=True))
        elif not has_own:
            del runs[writer]
    # Keras, and many scripts, give each split a writer of its own.
    splits = defaultdict(list)
    for folder, parts in runs.items():
        if folder.name in SPLITS and len(parts) == 1:
            splits[folder.parent].append(folder)
    for parent, children in splits.items():
        if any(child.name.startswith("train") for child in children) and (
            len(children) > 1 or parent in runs
        ):
            parts = [Part(runs.pop(child)[0].files, f"{child.name}/{{}}") for child in children]
            runs.setdefault(parent, []).extend(parts)
    return runs


def _line_of_chart(relative: Path, files: Sequence[Path]) -> str | None:
    """`add_scalars("loss", {"val": ...})` writes the tag `loss` in `loss_val`, or in `loss/val`."""
    tags = {value.tag for value in itertools.islice(tensorboard.values(files), _LOOK)}
    if len(tags) != 1:
        return None
    tag, name = tags.pop().decode(errors="replace"), relative.as_posix()
    if name.startswith((f"{tag.replace('/', '_')}_", f"{tag}/")):
        return f"{{}}/{name[len(tag) + 1 :]}"
    return None


def _is_trial(files: Sequence[Path]) -> bool:
    """`add_hparams` writes the settings and each result once, and no curve."""
    values = list(itertools.islice(tensorboard.values(files), _LOOK))
    has_settings = any(value.metadata.plugin.name == b"hparams" for value in values)
    return has_settings and len({value.tag for value in values}) == len(values)
