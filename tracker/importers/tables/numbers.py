"""Casts a table's text to numbers as people write them: `0,5`, `1 234.5`, `85%`, `tensor(0.5)`."""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.table import Mask, Table

_BATCH = 100_000  # cells cast at a time, so that their text is freed along the way
_MISSING = frozenset({"n/a", "#n/a", "<na>", "null", "-", "--", "–", "—"})
_MAYBE_MISSING = frozenset({"na", "none"})  # among other words, these are a setting's value
_WORDS = {"true": "1", "false": "0", "∞": "inf", "+∞": "inf", "-∞": "-inf"}
_OF_TOTAL = re.compile(r"(?:[a-z]+:? *)?\[?([\d,]+)(?: *(?:/|of) *[\d,]+)?\]?")  # epoch 3/10
_SPACED = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# One value as torch, NumPy, JAX or TensorFlow print it.
_PRINTED = re.compile(
    r"(?:tensor|array|(?:np|tf)\.\w+)\(\[*([^,()\[\]]+)\]*(?:, *[a-z_]+=.*)?\)"
    r"|<tf\..* numpy=([^,]+)>|\[+([^,\s\[\]]+)\]+"
)
# Commas are dropped only where they group thousands. pandas' `thousands` would read 0,5 as 5.
_NUMBER = r"""
CREATE MACRO number(text) AS TRY_CAST(CASE
    WHEN strlen(text) > 400 OR contains(text, '_') THEN NULL
    WHEN NOT contains(text, ',') THEN text
    WHEN regexp_full_match(text, '[+-]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d*)?(e-2)?')
        THEN replace(text, ',', '')
END AS DOUBLE)
"""
_CAST = r"""
SELECT number(text) AS point,
    number(translate(text, '.,', ',.')) AS comma,
    CASE WHEN regexp_full_match(text, '\d{1,19}') THEN text::UBIGINT END AS whole
FROM cells
"""


@functools.cache
def database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1}).execute(_NUMBER)


def _cast(texts: NDArray[Any]) -> list[Any]:
    """Masked arrays: each text with a decimal point, with a decimal comma, and as an integer."""
    found = database().register("cells", {"text": texts}).execute(_CAST).fetchnumpy()
    database().unregister("cells")
    return [np.ma.asarray(found[name]) for name in ("point", "comma", "whole")]


def cast_numbers(table: Table, options: Options) -> Table:
    """Text that is no number stays as it is, and a cell that stands for no value is removed."""
    cells = table.cells
    counters = table.in_columns(
        {c for c in table.columns if names.counter(c) or c == options.step_column}
    )
    text = np.fromiter(map(str.__instancecheck__, cells), bool, len(cells))
    accented = text & ~_where(table, text, str.isascii)
    # macOS spells accents apart, which would split one name.
    cells[accented] = [unicodedata.normalize("NFC", cell) for cell in cells[accented]]
    # In a counter, NaN is pandas' empty cell.
    missing = _where(table, counters, lambda cell: str(cell).casefold() == "nan")
    text &= ~missing & ~table.in_columns(_label_columns(table))
    shows_point, shows_comma, is_word = (np.zeros(len(cells), bool) for _ in range(3))
    ambiguous: list[tuple[int, float, float]] = []
    for start in range(0, len(cells), _BATCH):
        at = start + np.flatnonzero(text[start : start + _BATCH])
        point, comma, whole = _values(cells[at], counters[at])
        no_point, no_comma, is_whole = (np.ma.getmaskarray(a) for a in (point, comma, whole))
        is_whole = ~is_whole
        shows_point[at], shows_comma[at] = no_comma & ~no_point, no_point & ~no_comma
        is_word[at] = no_point & no_comma
        differ = (abs(point) > abs(comma)).filled(False) | (abs(point) < abs(comma)).filled(False)
        ambiguous += zip(at[differ], point[differ].tolist(), comma[differ].tolist(), strict=True)
        clear = ~is_word[at] & ~differ & ~is_whole
        cells[at[clear]] = np.where(no_point, comma.data, point.data)[clear]
        cells[at[is_whole]] = whole.compressed()  # exact, where a float would not be
    _settle(table, ambiguous, {".": shows_point, ",": shows_comma}, counters, options)
    missing |= _where(table, is_word, lambda cell: cell.casefold() in _MISSING)
    maybe = _where(table, is_word, lambda cell: cell.casefold() in _MAYBE_MISSING)
    has_words = table.in_a_column_with(is_word & ~missing & ~maybe)
    has_decimals = table.in_a_column_with(shows_point | shows_comma)
    return table.without(missing | (maybe & (has_decimals | ~has_words)))


def _where(table: Table, among: Mask, test: Callable[[Any], bool]) -> Mask:
    found = among.copy()
    found[among] = np.fromiter(map(test, table.cells[among]), bool)
    return found


def _label_columns(table: Table) -> set[str]:
    """Those in which `007` is a name."""
    labels = set(names.all_of(names.RUN_ID + names.RUN_NAME, table.columns))
    for column in names.all_of(names.KEY, table.columns):
        texts = {cell for cell in table.column(column) if isinstance(cell, str)}
        given = [text for text in texts if text.casefold() not in _MISSING | _MAYBE_MISSING]
        point, comma, _ = _values(np.array(given, object), np.zeros(len(given), bool))
        if (np.ma.getmaskarray(point) & np.ma.getmaskarray(comma)).any():
            labels.add(column)
    return labels


def _values(texts: NDArray[Any], is_counter: Mask) -> list[Any]:
    """As `_cast`, with a second try for texts that have more than a number in them."""
    point, comma, whole = _cast(texts)
    if (failed := np.ma.getmaskarray(point) & np.ma.getmaskarray(comma)).any():
        bare = map(_bare_number, texts[failed], is_counter[failed].tolist())
        point[failed], comma[failed], _ = _cast(np.fromiter(bare, object))
    return [point, comma, whole]


@functools.lru_cache(4096)
def _bare_number(text: str, is_counter: bool) -> str:
    if len(text) > 400:
        return text
    if not text.isascii():
        text = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", text))
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = text.casefold()
    if is_counter and (counted := _OF_TOTAL.fullmatch(text)):
        return counted[1]
    if printed := _PRINTED.fullmatch(text):
        inside = _bare_number(printed[printed.lastindex or 0].strip(), False)
        return re.sub(r"\.\d{3}$", r"\g<0>0", inside)  # a fourth decimal: this is no thousand
    text, scale = _SPACED.sub("", _WORDS.get(text, text)), ""
    if text.endswith("%"):
        text, scale = text[:-1].rstrip(), "e-2"
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"  # a spreadsheet's accounting format
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    return text + scale


def _settle(
    table: Table,
    ambiguous: list[tuple[int, float, float]],
    shows: dict[str, Mask],
    counters: Mask,
    options: Options,
) -> None:
    """Reads `1,234` by the decimal mark that its column shows, or else the file."""
    in_column = {mark: table.in_a_column_with(cells) for mark, cells in shows.items()}
    in_file = {mark for mark, cells in shows.items() if cells.any()}
    for position, point, comma in ambiguous:
        values = {".": point, ",": comma}
        # A list such as "1,2" in another column must not turn this one's 2.345 into 2345.
        usual = {"."} if table.decimal_point and "," not in table.cells[position] else set()
        marks = set(
            options.decimal or [m for m in ".," if in_column[m][position]] or in_file | usual
        )
        if len(marks) != 1 and counters[position]:
            marks = {mark for mark, value in values.items() if value.is_integer()}
        if len(marks) != 1:
            raise table.refusal(
                position,
                f"may be {point:g} or {comma:g}. Give the decimal mark: --decimal . or --decimal ,",
            )
        table.cells[position] = values[marks.pop()]
