"""Differences between two runs that are no fault, but make their gradients incomparable."""

from collections.abc import Iterator
from dataclasses import dataclass

from tracker.compare.layouts import groupings
from tracker.compare.recording import RankLog, Recording
from tracker.runners.probe.sketches.definition import SAMPLE_MODULUS


@dataclass(frozen=True)
class Obstacle:
    """Why a comparison is inconclusive."""

    reason: str
    advice: str


def same_data(reference: Recording, candidate: Recording, step: int) -> bool | None:
    """Whether the ranks' samples add up to the same; None where that was not seen."""
    for totals in (_sample_totals, _label_totals):
        ours, theirs = set(totals(reference, step)), set(totals(candidate, step))
        if ours and theirs:
            return not ours.isdisjoint(theirs)
    return None


def _sample_totals(run: Recording, step: int) -> Iterator[int]:
    readings = [found for rank in run.ranks.values() if (found := _readings(rank, step))]
    for choice in range(3 if readings else 0):
        yield from _totals([own[choice] for own in readings])


def _readings(rank: RankLog, step: int) -> list[int]:
    """A rank's sum if it trained on all that it drew, on the last of it, or one batch behind."""
    drawn = {n: record.event.get("samples", []) for n, record in rank.sketched.items()}
    sizes = [len(found) for found in drawn.values() if found]
    # A script that reads all its batches beforehand does not show which it uses when.
    if not (batches := drawn.get(step)) or (len(sizes) == 1 and len(batches) > 1 and 2 in drawn):
        return []
    usual = min(sizes)
    behind = batches
    if len(drawn.get(1, ())) == usual + 1:
        if step > 1 and step - 1 not in drawn:
            return []
        behind = [*drawn[step - 1][-1:], *batches[:-1]]
    return [sum(batches), sum(batches[-usual:]), sum(behind)]


def _label_totals(run: Recording, step: int) -> Iterator[int]:
    yield from _totals([found.event["labels"] for found in run.at(step) if "labels" in found.event])


def _totals(sums: list[int]) -> Iterator[int]:
    """Ranks that share a batch count once."""
    if sums:
        yield sum(set(sums)) % SAMPLE_MODULUS
        for groups in groupings(len(sums)):
            totals = {sum(sums[index] for index in group) % SAMPLE_MODULUS for group in groups}
            yield from totals if len(totals) == 1 else ()


def other_data(reference: Recording, candidate: Recording, step: int) -> Obstacle | None:
    if same_data(reference, candidate, step) is not False:
        return None
    sums = [str(record.event.get("samples")) for record in candidate.at(step)]
    alike = len(sums) > 1 and len(set(sums)) == 1 and sums[0] != "None"
    return Obstacle(
        f"The runs trained on different data at step {step}"
        + ("; every rank of the candidate drew the same batch." if alike else "."),
        "Give both runs the same global batch at each step: the same order (shuffle=False, or one "
        "sampler with one seed), no random augmentation, and a batch size per rank that, times the "
        "data-parallel ranks and the accumulation steps, equals the reference's.",
    )


def other_masks(reference: Recording, candidate: Recording, step: int) -> Obstacle | None:
    # Without a DataLoader to mark where the first step begins, the second speaks for it.
    unmarked = step == 1 and not all("samples" in record.event for record in candidate.at(1))
    ours, theirs = (
        {
            found.event["random"]
            for found in run.at(step) + run.at(2) * unmarked
            if "random" in found.event
        }
        for run in (reference, candidate)
    )
    if ours == theirs:
        return None
    who = "The runs drew different" if ours and theirs else "Only one of the runs drew"
    return Obstacle(
        f"{who} random numbers in step {step}, as dropout masks or random batches do.",
        "Set dropout and other noise to 0 in both runs, and fix the batches. Masks depend on how a "
        "batch is split, so one seed is not enough.",
    )


def skipped(run: Recording, step: int) -> bool:
    """Whether a gradient scaler passed over this step."""
    return any(run.curve("overflow", step))
