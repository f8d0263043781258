"""Where checkpoints came from, as `tracker checkpoint` says it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tracker.analysis import phrases
from tracker.lineage.origin import Origin
from tracker.render import terminal
from tracker.render.figures.markup import time_text
from tracker.store.lineage import Save


def origins_text(origins: Sequence[Origin]) -> str:
    return "\n\n".join(phrases.printable("\n  ".join(_lines(origin))) for origin in origins)


def _lines(origin: Origin) -> Iterator[str]:
    names = os.path.commonpath(origin.files).removeprefix(os.getcwd() + os.sep)
    if len(origin.files) > 1:
        names += f" ({phrases.count(len(origin.files), 'file')})"
    if save := origin.save:
        yield f"{names}: saved by {_who(origin, save)}, on {time_text(save.time)} UTC."
        if save.path not in map(str, origin.files):
            yield f"It was saved as {save.path}."
    else:
        yield f"{names}: no run in this data folder is known to have saved it."
    if (closest := origin.closest) and closest.missing:
        yield (
            f"{closest.path} was saved by {_who(origin, closest)}. This file lacks or differs in "
            f"{len(closest.missing):,} of its {phrases.count(closest.tensors, 'tensor')}: "
            f"{phrases.listed(closest.missing)}."
        )
    elif closest:
        yield f"It holds all that {_who(origin, closest)} saved in {closest.path}, and more."
    yield from (f"Not whole: {problem}" for problem in origin.problems)
    if not save:
        return
    if not origin.problems:
        yield "It is whole: every tensor is as it was saved."
    if others := [os.path.basename(path) for path in origin.others]:
        yield f"That step saved other weights too, in {phrases.listed(others)}."
    for one in origin.findings:
        where = "" if one.run_id == save.run_id else f" of run {one.name} ({one.run_id})"
        finding = one.finding
        yield f"It comes after {finding.kind} at {terminal.step_text(finding)}{where}:"
        yield f"  {finding.summary}"
    if not origin.findings:
        yield "No finding came before it."
    for load in origin.ancestors:
        yield f"Run {load.name} started from {load.path}{load.source_text}."
    if runs := [f"{load.name} ({load.run_id})" for load in origin.loaded_by]:
        yield f"Loaded by {phrases.listed(list(dict.fromkeys(runs)), 8)}."


def _who(origin: Origin, save: Save) -> str:
    attempt = f" of attempt {save.attempt}" if save.attempt else ""
    return f"run {origin.name} ({save.run_id}) at step {save.step}{attempt}"


def origins_json(origins: Sequence[Origin]) -> str:
    return terminal.json_text([_document(origin) for origin in origins])


def _document(origin: Origin) -> dict[str, Any]:
    save, closest = origin.save, origin.closest
    return {
        "files": origin.files,
        "run_id": save and save.run_id,
        "name": save and origin.name,
        "attempt": save and save.attempt,
        "step": save and save.step,
        "saved_as": save and save.path,
        "whole": False if origin.problems else save and True,
        "problems": origin.problems,
        "saved_with": origin.others,
        "findings": [{"run_id": one.run_id} | one.finding.to_json() for one in origin.findings],
        "started_from": list(map(vars, origin.ancestors)),
        "loaded_by": list(map(vars, origin.loaded_by)),
        "closest": closest and vars(closest),
    }
