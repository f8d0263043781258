"""Finds the later trials of the command that made a run."""

import os
from pathlib import Path

from tracker.logs.folder import RunFolder
from tracker.runners.probe.trials.sweep import LABEL, Sweep, folder_of, marks_of


def later_trials(first: RunFolder) -> dict[str, RunFolder]:
    """By label, in the order of their numbers."""
    try:
        labels = list(filter(LABEL.fullmatch, os.listdir(marks_of(str(first.path)))))
    except OSError:
        return {}
    labels.sort(key=lambda label: [(len(part), part) for part in label.split(".")])
    return {label: trial_of(first, label) for label in labels}


def trial_of(first: RunFolder, label: str) -> RunFolder:
    return RunFolder(Path(folder_of(str(first.path), label)))


def open_trial(first: RunFolder, label: str) -> RunFolder:
    sweep = Sweep(str(first.path))
    os.makedirs(sweep.marks, exist_ok=True)
    return RunFolder(Path(sweep.open(label)))
