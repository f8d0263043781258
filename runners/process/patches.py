"""Compares two texts line by line, within a limit of work."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator

_MAX_STEPS = 5_000_000  # about a second's work


class LineMatcher(difflib.SequenceMatcher[str]):
    """difflib takes quadratic time where every other line has changed, as after a formatter.

    What is left when the steps are spent counts as replaced: a longer patch, and still a true one.
    """

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        places = vars(self)["b2j"]
        self._costs, self._steps = [1 + len(places.get(line, ())) for line in old], 0

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        cost = sum(self._costs[alo:ahi])
        if self._steps + cost > _MAX_STEPS and self._steps:
            return difflib.Match(alo, blo, 0)
        self._steps += cost
        return super().find_longest_match(alo, ahi, blo, bhi)


def unified(path: str, old: str | None, new: str | None) -> str:
    """A patch that `git apply` takes, empty if they are equal. None stands for no file."""
    end = "\t" if " " in path else ""
    before = os.devnull if old is None else f"a/{path}{end}"
    after = os.devnull if new is None else f"b/{path}{end}"
    hunks = list(_hunks(lines_of(old), lines_of(new)))
    lines = hunks and [f"--- {before}\n", f"+++ {after}\n", *hunks]
    patch = "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
    if (old is None) != (new is None):
        patch = f"{'new' if old is None else 'deleted'} file mode 100644\n{patch}"
    return patch and f"diff --git a/{path} b/{path}\n{patch}"


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in LineMatcher(old, new).get_grouped_opcodes():
        first, last = group[0], group[-1]
        yield f"@@ -{_range(first[1], last[2])} +{_range(first[3], last[4])} @@\n"
        for kind, start, end, new_start, new_end in group:
            yield from ((" " if kind == "equal" else "-") + line for line in old[start:end])
            if kind != "equal":
                yield from (f"+{line}" for line in new[new_start:new_end])


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def lines_of(text: str | None) -> list[str]:
    """With their ends. `splitlines` would also split at a form feed."""
    *whole, last = (text or "").split("\n")
    return [f"{line}\n" for line in whole] + [last] * bool(last)
