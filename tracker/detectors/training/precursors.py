"""Remembers what each rank has just done, to say what came before a drift."""

from collections import defaultdict, deque
from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import Step

_STEPS_BEFORE = 2
_SIGNS = {
    "restored": "loaded a state dict",
    "edited": "changed the weights outside the optimizer",
}
SKIPPED = "skipped the update"
OWN_DOING = (*_SIGNS.values(), "cast parameters")


class Precursors:
    def __init__(self) -> None:
        self._steps: deque[AlignedStep] = deque(maxlen=_STEPS_BEFORE + 1)
        self._saves: deque[tuple[int, str]] = deque(maxlen=4096)

    def see_step(self, step: AlignedStep) -> None:
        self._steps.append(step)

    def see_save(self, step: int, path: str) -> None:
        self._saves.append((step, path))

    def last_save(self, through: int) -> tuple[int, str] | None:
        return max((save for save in self._saves if save[0] <= through), default=None)

    def recent(self, ranks: set[int]) -> dict[tuple[int, str], list[int]]:
        """By step and deed, those of these ranks that did it."""
        deeds: dict[tuple[int, str], list[int]] = defaultdict(list)
        for before, step in zip(self._steps, list(self._steps)[1:], strict=False):
            present = sorted(ranks & step.ranks.keys() & before.ranks.keys())
            passes = {rank: step.ranks[rank].event.get("backwards", 1) for rank in present}
            fewest = min(passes.values(), default=1)
            for rank in present:
                for deed in _deeds(before.ranks[rank], step.ranks[rank]):
                    deeds[step.number, deed].append(rank)
                if passes[rank] > fewest:
                    deeds[step.number, "ran more backward passes than the others"].append(rank)
        return deeds


def told(deeds: dict[tuple[int, str], list[int]]) -> list[str]:
    return [
        f"{phrases.ranks(who)} {deed} (step {phrases.step(step)})"
        for (step, deed), who in deeds.items()
    ]


def _deeds(before: Step, step: Step) -> Iterator[str]:
    # A load also shows as an edit.
    yield from [deed for field, deed in _SIGNS.items() if field in step.event][:1]
    if step.overflow:
        yield SKIPPED
    if step.table is before.table:
        return
    earlier = {(p.model, p.name): p for p in before.table.parameters}
    pairs = [(earlier.get((p.model, p.name)), p) for p in step.table.parameters]
    kept = [(old, new) for old, new in pairs if old is not None]
    if len(kept) < len(pairs):
        yield "added parameters"
    if any(old.dtype != new.dtype for old, new in kept):
        yield "cast parameters"
    if any(new.trainable and not old.trainable for old, new in kept):
        yield "unfroze parameters"
    if any(old.trainable and not new.trainable for old, new in kept):
        yield "froze parameters"
    if any(old.optimizer != new.optimizer for old, new in kept):
        yield "changed which parameters the optimizer holds"
