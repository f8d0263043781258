"""Cuts a resumed run at its resumes, and sets each part beside the same steps of the reference."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracker.analysis.steps import Step
from tracker.compare.recording import RankLog, Recording
from tracker.compare.reloads import changed, pack
from tracker.compare.shards import START, WEIGHTS, shards_of
from tracker.compare.sketch import relative_distance, stored_records
from tracker.runners.probe.events import BaselineEvent

_CLEARLY_NEARER = 4  # times, than the reference's weights at any other step


def parts_of(reference: Recording, candidate: Recording) -> list[Recording]:
    """The candidate between its resumes, by the job's steps, and without steps that it redid.

    A reference that loads a checkpoint too has stages, and is no run without a stop.
    """
    reloads = len(candidate.parts) > len({part.attempt for part in candidate.parts})
    if reference.parts or (reloads and reference.is_fingerprint):  # which does not show its loads
        return [candidate]
    offset = _first_step(reference, (candidate.parts or [candidate])[0])
    parts: list[Recording] = []
    for part in candidate.parts or [candidate]:
        start = part.start + offset
        if parts and start >= reference.steps:
            break
        parts = [_until(earlier, start) for earlier in parts if earlier.start < start]
        parts.append(_moved(part, start, parts[-1] if parts else None) if start else part)
    return parts


def since(run: Recording, start: int) -> Recording:
    """From the end of a step on, with that step in the place of the initial weights."""
    ranks = {}
    for rank, log in run.ranks.items():
        sketched = {start: first} if (first := _all_weights(log, start)) else {}
        sketched |= {n: step for n, step in log.sketched.items() if n > start}
        curve = {n: event for n, event in log.curve.items() if n > start}
        ranks[rank] = replace(log, sketched=sketched, curve=curve)
    return replace(run, ranks=ranks, start=start)


def _all_weights(log: RankLog, number: int) -> Step | None:
    """A step sketches the weights that it updates, and leaves frozen ones to an earlier step."""
    if (step := log.sketched.get(number)) is None:
        return None
    records = {}
    for earlier in (one for n, one in log.sketched.items() if n <= number):
        positions, stored = stored_records(earlier.event.weight_sketches)
        for row, record in zip(earlier.table.at(positions), stored, strict=False):
            if (position := step.table.positions.get((row.model, row.name))) is not None:
                records[position] = np.append(np.float32(position), record)
    packed = pack(np.array(list(records.values()), "<f4"))
    return replace(step, event=BaselineEvent(step=number, weight_sketches=packed))


def _until(run: Recording, last: int) -> Recording:
    ranks = {
        rank: replace(
            log,
            last_step=min(log.last_step, last),
            sketched={n: step for n, step in log.sketched.items() if n <= last},
            curve={n: event for n, event in log.curve.items() if n <= last},
            digests={n: own for n, own in log.digests.items() if n <= last},
        )
        for rank, log in run.ranks.items()
    }
    return replace(run, ranks=ranks)


def _moved(run: Recording, start: int, before: Recording | None) -> Recording:
    """With its steps counted on from `start`."""
    ranks = {}
    for rank, log in run.ranks.items():
        sketched = {}
        # A process that resumes by itself does not sketch the weights that it has loaded.
        is_reload = 0 not in log.sketched and before and before.attempt == run.attempt
        if before and is_reload and (first := _all_weights(before.ranks[rank], start)):
            sketched[start] = first
        for n, step in log.sketched.items():
            sketched[start + n] = replace(step, event=changed(step.event, step=start + n))
        ranks[rank] = replace(
            log,
            last_step=log.last_step and start + log.last_step,
            sketched=sketched,
            curve={start + n: event for n, event in log.curve.items()},
            digests={start + n: own for n, own in log.digests.items()},
            buffers={start + n: own for n, own in log.buffers.items()},
            outputs=[changed(event, step=start + event.step) for event in log.outputs],
        )
    return replace(run, ranks=ranks, start=start)


def _first_step(reference: Recording, candidate: Recording) -> int:
    """The reference's step from whose weights the candidate starts, as one does that loads them."""
    counted = candidate.counted_before - reference.counted_before
    own = candidate.weight_digests(0)
    alike = [n for n in (0, *reference.curve_steps) if own and reference.weight_digests(n) == own]
    if alike and alike[0] and counted not in alike:
        return alike[0]
    if counted > 1:  # a framework may step its optimizer once as it starts
        return counted
    if alike:
        return alike[0]
    return next(_nearest_step(reference, candidate), 0) if candidate.resumed else 0


def _nearest_step(reference: Recording, candidate: Recording) -> Iterator[int]:
    """For runs that agree only up to rounding, and whose optimizer keeps no count."""
    steps = sorted(reference.sketched_steps)
    ours = {(one.row.name, one.sketch.shape): one.sketch for one in shards_of(reference, steps)}
    gaps = [
        np.where(own.seen[WEIGHTS], relative_distance(own[WEIGHTS], one.sketch[START]), np.nan)
        for one in shards_of(candidate, [0])
        if (own := ours.get((one.row.name, one.sketch.shape))) is not None
    ]
    if moving := [own for own in gaps if np.isfinite(own).all()]:
        nearest, *others = sorted(zip(np.median(moving, 0), steps, strict=True))
        if others and nearest[0] * _CLEARLY_NEARER < others[0][0]:
            yield nearest[1]
