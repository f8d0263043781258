"""Words for which ranks diverged and when, be it in weights, buffers or optimizer state."""

from collections.abc import Collection, Iterable, Sequence

from tracker.analysis import phrases
from tracker.analysis.majority import majority


def who_diverged(splits: Iterable[Sequence[Collection[int]]]) -> tuple[tuple[int, ...], str]:
    """The ranks outside a majority, and `on rank 2 diverged from ranks 0-1`.

    Each split has the ranks that share each value.
    """
    involved, apart = set[int](), set[int]()
    for sides in splits:
        involved.update(*sides)
        agreeing = majority(sides)
        apart.update(*(side for side in sides if side is not agreeing))
    others = phrases.ranks(involved - apart) if involved - apart else "each other"
    return tuple(sorted(apart)), f"on {phrases.ranks(apart)} diverged from {others}"


def when_diverged(step: int, last_equal: int) -> str:
    if step == 0:
        return "before the first update"
    if last_equal + 1 < step:
        return f"between steps {phrases.step(last_equal + 1)} and {phrases.step(step)}"
    return f"at step {phrases.step(step)}"
