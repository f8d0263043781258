"""Numbers as people write them: `0,5`, `1 234.5`, `85%`, `tensor(0.5)`, `#N/A`."""

import math
import re
from dataclasses import dataclass

MISSING = frozenset({"na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "–", "—"})

_WORDS = {"true": 1.0, "false": 0.0, "∞": math.inf, "+∞": math.inf, "-∞": -math.inf}
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TYPESET = _FULL_WIDTH | dict.fromkeys(map(ord, "\u2212\u2013"), ord("-"))
_NON_FINITE = re.compile(r"[+-]?(nan|inf|infinity)")
_WRAPPED = re.compile(r"(?:tensor|np\.\w+|array)\(([^,()\[\]]+)(?:, .*)?\)")
_SPACED = re.compile(r"[+-]?\d{1,3}(?:[ '\u2019\u00a0\u202f\u2009]\d{3})+(?!\d)")
# Nearly every cell is one of these, which no locale could mean otherwise.
_PLAIN = re.compile(r"-?(?:\d+|0\.\d+|\d+\.(?:\d{1,2}|\d{4,}))(?:[eE][+-]?\d+)?", re.ASCII)


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    digits = rf"(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)"
    scientific = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)e[+-]?\d+"
    return re.compile(rf"[+-]?(?:{digits}|{scientific})", re.ASCII)


_POINT, _COMMA = _pattern(".", ","), _pattern(",", ".")


@dataclass(frozen=True, slots=True)
class Number:
    """What a cell is worth if the decimal mark is a point, and if it is a comma."""

    point: float | None
    comma: float | None

    @property
    def mark(self) -> str | None:
        """The decimal mark that this cell proves."""
        return "," if self.point is None else "." if self.comma is None else None


def plain(text: str) -> float | None:
    return float(text) if _PLAIN.fullmatch(text) else None


def number(text: str) -> Number | None:
    if len(text) > 400:
        return None
    text = text.translate(_TYPESET).casefold()
    if wrapped := _WRAPPED.fullmatch(text):
        inside = number(wrapped[1].strip())
        return inside and Number(inside.point, None)
    if text in _WORDS or _NON_FINITE.fullmatch(text):
        value = _WORDS[text] if text in _WORDS else float(text)
        return Number(value, value)
    scale = ""
    if text.endswith("%") and "e" not in text:
        text, scale = text[:-1].rstrip(), "e-2"
    if text.startswith("(") and text.endswith(")") and " " not in text:
        text = f"-{text[1:-1]}"  # a spreadsheet's accounting format
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    if spaced := _SPACED.match(text):
        text = re.sub(r"[^\d+-]", "", spaced[0]) + text[spaced.end() :]
    point = float(text.replace(",", "") + scale) if _POINT.fullmatch(text) else None
    comma = None
    if _COMMA.fullmatch(text):
        comma = float(text.replace(".", "").replace(",", ".") + scale)
    return None if point is None and comma is None else Number(point, comma)
