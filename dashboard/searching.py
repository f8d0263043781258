"""The search on the list of runs: words, and comparisons such as `lr<0.01`."""

import contextlib
import difflib
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any

from tracker.dashboard.listing import values
from tracker.render.figures.markup import moment, value_text
from tracker.store import RunRow

_WORD = re.compile(r'(?:"[^"]*"|\S)+')
_SPACED_SIGN = re.compile(r'("[^"]*")|\s*([<>=!]+)\s*')
_COMPARISON = re.compile(r"([^<>=!]+)([<>=!]+)(.+)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
    "==": operator.eq,
}


def matches(run: RunRow, search: str) -> bool:
    """Each word must occur in the run's texts, or be a comparison that holds."""
    columns = values(run)
    texts = [run.id, run.notes, run.layout, *run.tags]
    texts += [value for value in columns.values() if isinstance(value, str)]
    haystack = "\n".join(filter(None, texts)).casefold()

    def is_met(word: str) -> bool:
        if not (found := _COMPARISON.fullmatch(word)):
            return word in haystack
        key, sign, wanted = found.groups()
        # A name may spell a setting out, and then `seed=1` is not the start of `seed=10`.
        if re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_]|\.\d)", haystack):
            return True
        own = [columns[name] for name in _meant(key, columns) if columns[name] is not None]
        if not own or sign not in _OPERATORS:
            return False
        return (all if sign == "!=" else any)(_holds(value, sign, wanted) for value in own)

    return all(map(is_met, _words(search)))


def hints(runs: Sequence[RunRow], search: str) -> list[str]:
    """What is doubtful about the comparisons in a search."""
    comparisons = list(filter(None, map(_COMPARISON.fullmatch, _words(search))))
    columns = dict.fromkeys(name for run in runs for name in values(run)) if comparisons else {}
    told = []
    for found in comparisons:
        key, sign, _ = found.groups()
        meant = _meant(key, columns)
        if sign not in _OPERATORS:
            told.append(f"`{sign}` is no comparison; use one of `= != < <= > >=`.")
        elif len(meant) > 1:
            names = ", ".join(f"`{name}`" for name in meant)
            told.append(f"`{key}` is tried as each of {names}.")
        elif not meant and not any(matches(run, f'"{found[0]}"') for run in runs):
            near = difflib.get_close_matches(key, [name.rpartition(".")[2] for name in columns], 1)
            guess = f" Did you mean `{near[0]}`?" if near else ""
            told.append(f"No run has a column or key `{key}`.{guess}")
    return told


def _words(search: str) -> list[str]:
    tight = _SPACED_SIGN.sub(lambda found: found[1] or found[2], search.casefold())
    return [word.replace('"', "") for word in _WORD.findall(tight)]


def _meant(key: str, columns: Iterable[str]) -> list[str]:
    """The columns of that name; failing those, the nested ones that end in it."""
    whole = (key, f"config.{key}", f"summary.{key}")
    exact = [name for name in columns if name.casefold() in whole]
    return exact or [name for name in columns if name.casefold().endswith(f".{key}")]


def _holds(value: Any, sign: str, wanted: str) -> bool:
    compare = _OPERATORS[sign]
    if isinstance(value, datetime):
        return compare(moment(value)[: len(wanted)], wanted)
    numbers = _number(value), _number(wanted)
    if None not in numbers and wanted != "nan":
        return compare(*numbers)
    if numbers.count(None) == 1 and sign not in ("=", "==", "!="):
        return False  # "auto" is neither more nor less than a number
    return compare(value_text(value).casefold(), wanted)


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(_THOUSANDS.sub("", value) if isinstance(value, str) else value)
    return None
