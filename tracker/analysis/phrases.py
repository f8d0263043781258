"""Words for ranks, parameters and amounts, the same in every message."""

import re
from collections.abc import Callable, Iterable, Sequence

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_STEP = re.compile("\u2063(-?[0-9]+)\u2063")  # between invisible separators


def step(number: int) -> str:
    """A rank's step number, for a detector's sentence. The monitor turns it into the job's.

    A detector cannot: where a resumed attempt began may be known only once older logs are read.
    """
    return f"\u2063{number}\u2063"


def with_job_steps(text: str, job_step: Callable[[int], int]) -> str:
    return _STEP.sub(lambda found: str(job_step(int(found[1]))), text)


def printable(text: str) -> str:
    """Recorded text with its control characters spelled out, so that a terminal obeys none."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def spans(numbers: Iterable[int], most: int = 8) -> str:
    """`0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most])
    rest = sum(b - a + 1 for a, b in runs[most:])
    return f"{shown} and {rest} more" if rest else shown


def ranks(numbers: Iterable[int], most: int = 8) -> str:
    """`rank 2` or `ranks 0-3, 7`."""
    distinct = set(numbers)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {spans(distinct, most)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """`a`, `a and b`, or `a, b, c and 4 more`."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def sentence(text: str) -> str:
    """Capitalise a clause that starts with one of our words, never with a user's name."""
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(amount: float) -> str:
    """Of bytes: `512 KiB` or `1.5 GiB`."""
    power = sum(amount >= 1000 * 1024**n for n in range(4))
    return f"{amount / 1024**power:.3g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
