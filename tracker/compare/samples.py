"""Whether two runs trained on the same global batch, however each split it."""

from collections.abc import Iterator, Sequence

from tracker.compare.layouts import groupings
from tracker.compare.recording import RankLog, Recording
from tracker.runners.probe.sketches.definition import SAMPLE_MODULUS


def same_samples(reference: Recording, candidate: Recording, step: int) -> bool | None:
    """Whether the ranks' samples add up to the same; None where that was not seen."""
    for totals in (_sample_totals, _label_totals):
        ours, theirs = set(totals(reference, step)), set(totals(candidate, step))
        if ours and theirs:
            return not ours.isdisjoint(theirs)
    return None


def _sample_totals(run: Recording, step: int) -> Iterator[int]:
    readings = [found for rank in run.ranks.values() if (found := _possible_sums(rank, step))]
    for sums in zip(*readings, strict=True):
        yield from _totals(sums)


def _possible_sums(rank: RankLog, step: int) -> list[int]:
    """A rank's sum if it trained on all that it drew, on the last of it, or one batch behind."""
    drawn = {n: record.event.samples or [] for n, record in rank.sketched.items()}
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
    yield from _totals([s.event.labels for s in run.at(step) if s.event.labels is not None])


def _totals(sums: Sequence[int]) -> Iterator[int]:
    """Ranks that share a batch count once."""
    if sums:
        yield sum(set(sums)) % SAMPLE_MODULUS
        for groups in groupings(len(sums)):
            totals = {sum(sums[index] for index in group) % SAMPLE_MODULUS for group in groups}
            yield from totals if len(totals) == 1 else ()
