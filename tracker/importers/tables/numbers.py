"""Casts a table's text to numbers as people write them: `0,5`, `1 234.5`, `85%`, `tensor(0.5)`."""

import functools
import re
import unicodedata
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.table import Mask, Table

_Readings = dict[int, tuple[float, float]]  # by position: with a decimal point, and with a comma
_BATCH = 30_000  # cells cast at a time, so that their text is freed along the way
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
SELECT coalesce(point, comma, 0) AS number,
    coalesce(comma, 0) AS comma,
    coalesce(whole, 0) AS whole,
    CASE
        WHEN whole IS NOT NULL THEN $WHOLE
        WHEN point = comma THEN $EITHER
        WHEN point <> comma THEN $AMBIGUOUS
        WHEN point IS NOT NULL THEN $POINT
        WHEN comma IS NOT NULL THEN $COMMA
        ELSE $WORD
    END AS kind
FROM (
    SELECT number(text) AS point,
        CASE
            WHEN regexp_matches(text, ',|\.\d{3}(e-2)?$') THEN number(translate(text, '.,', ',.'))
            WHEN NOT contains(text, '.') THEN point
        END AS comma,
        CASE WHEN regexp_full_match(text, '\d{1,19}') THEN text::UBIGINT END AS whole
    FROM cells
)
"""


class _Kind(IntEnum):
    """What the cast makes of a text. 0 stands for a cell that was not cast."""

    WORD = 1
    WHOLE = 2  # 1234, kept exact where a float would not be
    EITHER = 3  # -1e5: the same with either decimal mark
    POINT = 4  # 1,234.5
    COMMA = 5  # 0,5
    AMBIGUOUS = 6  # 1,234


@functools.cache
def database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1}).execute(_NUMBER)


def cast_numbers(table: Table, options: Options) -> Table:
    """Text that is no number stays as it is, and a cell that stands for no value is removed."""
    cells = table.cells
    counters = table.in_columns({options.step_column, *filter(names.counter, table.columns)})
    # In a counter, NaN is pandas' empty cell.
    missing = _where(table, counters, lambda cell: str(cell).casefold() == "nan")
    is_text = table.is_text()
    is_label = table.in_columns(_label_columns(table))
    to_cast = is_text & ~is_label & ~missing
    kinds = np.zeros(len(cells), np.int8)
    ambiguous: _Readings = {}
    for start in range(0, len(cells), _BATCH):
        at = start + np.flatnonzero(to_cast[start : start + _BATCH])
        found = _cast(cells[at], counters[at])
        kinds[at] = kind = found["kind"]
        is_whole, is_ambiguous = kind == _Kind.WHOLE, kind == _Kind.AMBIGUOUS
        is_float = np.isin(kind, [_Kind.EITHER, _Kind.POINT, _Kind.COMMA])
        cells[at[is_whole]] = found["whole"][is_whole]
        cells[at[is_float]] = found["number"][is_float]
        for n in np.flatnonzero(is_ambiguous).tolist():
            ambiguous[at.item(n)] = found["number"].item(n), found["comma"].item(n)
    _settle_marks(table, ambiguous, kinds, counters, options)

    words = kinds == _Kind.WORD
    kept = words | (is_text & is_label)
    # macOS spells accents apart, which would split one name.
    cells[kept] = np.fromiter((unicodedata.normalize("NFC", cell) for cell in cells[kept]), object)
    missing |= _where(table, words, lambda cell: cell.casefold() in _MISSING)
    maybe = _where(table, words, lambda cell: cell.casefold() in _MAYBE_MISSING)
    has_words = table.in_a_column_with(words & ~missing & ~maybe)
    has_floats = table.in_a_column_with(kinds > _Kind.WHOLE)
    return table.without(missing | (maybe & (has_floats | ~has_words)))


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
        if _Kind.WORD in _cast(np.array(given, object), np.zeros(len(given), bool))["kind"]:
            labels.add(column)
    return labels


def _cast(texts: NDArray[Any], is_counter: Mask) -> dict[str, NDArray[Any]]:
    """The columns of `_CAST`. A word gets a second try, without what may be around a number."""
    found = _query(texts)
    if (words := found["kind"] == _Kind.WORD).any():
        bare = map(_bare_number, texts[words], is_counter[words].tolist())
        for name, values in _query(np.fromiter(bare, object)).items():
            found[name][words] = values
        found["kind"][words & (found["kind"] == _Kind.WHOLE)] = _Kind.EITHER
    return found


def _query(texts: NDArray[Any]) -> dict[str, Any]:
    cells = database().register("cells", {"text": texts})
    return cells.execute(_CAST, {kind.name: kind.value for kind in _Kind}).fetchnumpy()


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


def _settle_marks(
    table: Table, ambiguous: _Readings, kinds: NDArray[np.int8], counters: Mask, options: Options
) -> None:
    """Reads `1,234` by the decimal mark that its column shows, or else the file."""
    shows = {".": kinds == _Kind.POINT, ",": kinds == _Kind.COMMA}
    in_column = {mark: table.in_a_column_with(cells) for mark, cells in shows.items()}
    in_file = {mark for mark, cells in shows.items() if cells.any()}
    for position, (point, comma) in ambiguous.items():
        values = {".": point, ",": comma}
        # A list such as "1,2" in another column must not turn this one's 2.345 into 2345.
        usual = {"."} if table.decimal_point and "," not in table.cells[position] else set()
        own = {mark for mark in values if in_column[mark][position]}
        marks = set(options.decimal or own or in_file | usual)
        if len(marks) != 1 and counters[position]:
            marks = {mark for mark, value in values.items() if value.is_integer()}
        if len(marks) != 1:
            advice = "Give the decimal mark: --decimal . or --decimal ,"
            raise table.refusal(position, f"may be {point:g} or {comma:g}. {advice}")
        table.cells[position] = values[marks.pop()]
