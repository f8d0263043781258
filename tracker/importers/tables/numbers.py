"""Numbers as people write them: `0,5`, `1 234.5`, `85%`, `tensor(0.5)`."""

import contextlib
import re
import unicodedata

_WORDS = {"true": "1", "false": "0", "∞": "inf", "+∞": "inf", "-∞": "-inf"}
# One value as torch, NumPy, JAX or TensorFlow print it.
_PRINTED = re.compile(
    r"(?:tensor|array|(?:np|tf)\.\w+)\(\[*([^,()\[\]]+)\]*(?:, *[a-z_]+=.*)?\)"
    r"|<tf\..* numpy=([^,]+)>|\[+([^,\s\[\]]+)\]+"
)
_SPACED = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d*)?")
_SWAPPED = str.maketrans(".,", ",.")
# Nearly every cell is one of these, which no locale could mean otherwise.
_PLAIN = re.compile(r"-?(?:\d+|0\.\d+|\d+\.(?:\d{1,2}|\d{4,}))(?:[eE][+-]?\d+)?", re.ASCII)


def plain(text: str) -> float | None:
    if len(text) < 20 and text.isdecimal():
        return int(text)  # exact, where a float would not be
    return float(text) if _PLAIN.fullmatch(text) else None


def readings(text: str) -> dict[str, float]:
    """What a cell is worth under each decimal mark that it allows. Empty for text."""
    if len(text) > 400:
        return {}
    text = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", text).casefold())
    if printed := _PRINTED.fullmatch(text):
        inside = readings(printed[printed.lastindex or 0].strip())
        return {".": inside["."]} if "." in inside else {}
    text, scale = _SPACED.sub("", _WORDS.get(text, text)), ""
    if text.endswith("%"):
        text, scale = text[:-1].rstrip(), "e-2"
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"  # a spreadsheet's accounting format
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    found = {}
    for mark, spelled in ((".", text), (",", text.translate(_SWAPPED))):
        # pandas' `thousands` would drop a comma wherever it stands, and read 0,5 as 5.
        if "_" not in spelled and ("," not in spelled or _GROUPED.fullmatch(spelled)):
            with contextlib.suppress(ValueError):
                found[mark] = float(spelled.replace(",", "") + scale)
    return found
