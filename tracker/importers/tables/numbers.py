"""Casts a table's text to numbers as people write them: `0,5`, `1 234.5`, `85%`, `tensor(0.5)`."""

import functools
import re
import unicodedata
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, cast

import duckdb
import numpy as np
from numpy.typing import NDArray

from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column import FLOAT, THOUSANDS, Cell, Column
from tracker.importers.tables.table import Table

_ADVICE = "Give the decimal mark: --decimal . or --decimal ,"
_BATCH = 30_000  # texts cast at a time
_MISSING = frozenset({"n/a", "#n/a", "<na>", "null", "-", "--", "–", "—"})
_MAYBE_MISSING = frozenset({"na", "none"})  # among other words, these are a setting's value
_WORDS = {"true": "1", "false": "0", "∞": "inf", "+∞": "inf", "-∞": "-inf"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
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
    """What the cast makes of a text."""

    WORD = 1
    WHOLE = 2  # 1234, kept exact where a float would not be
    EITHER = 3  # -1e5: the same with either decimal mark
    POINT = 4  # 1,234.5
    COMMA = 5  # 0,5
    AMBIGUOUS = 6  # 1,234


@functools.cache
def database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1}).execute(_NUMBER)


class _Reading(NamedTuple):
    kind: int
    number: float  # with a decimal point, if it may have one
    comma: float
    whole: int


_WORD = _Reading(_Kind.WORD, 0, 0, 0)
_Readings = dict[str, _Reading]  # by text


def cast_numbers(table: Table, options: Options) -> Table:
    """Text that is no number stays as it is, and a cell that stands for no value is removed."""
    counters = {c for c in table.columns if c == options.step_column or names.counter(c)}
    table = table.with_columns({name: _without_nan(table.columns[name]) for name in counters})
    labels = {name for name, column in table.columns.items() if _is_label(name, column)}
    texts = {name: own.texts for name, own in table.columns.items() if name not in labels}
    readings = {
        is_counter: _read(
            {t for n, own in texts.items() if (n in counters) == is_counter for t in own},
            is_counter,
        )
        for is_counter in (False, True)
    }
    kinds = {name: {readings[name in counters][t].kind for t in own} for name, own in texts.items()}
    shown = {name: _marks_in(table.columns[name], own) for name, own in kinds.items()}
    in_file, columns = set().union(*shown.values()), {}
    doubts: list[tuple[int, int, str, Column, int]] = []  # the first of each column, after its row
    for name, column in table.columns.items():
        if name in labels:
            columns[name] = column.respelled([_composed(cell) for cell in column.spelled])
            continue
        marks = _Marks(options.decimal, shown[name], in_file, table.decimal_point, name in counters)
        column, own = _with_thousands(column, marks), readings[name in counters]
        cells = [
            _cell(cell, own.get(cell) or _thousands(cell), marks) if isinstance(cell, str) else cell
            for cell in column.spelled
        ]
        if None in cells:
            unread = [code for code, cell in enumerate(cells) if cell is None]
            position = int(np.argmax(np.isin(column.codes, unread)))
            doubts.append((column.rows[position], len(doubts), name, column, position))
            continue
        has_floats = column.has_floats or max(kinds[name], default=0) > _Kind.WHOLE
        column = column.respelled(cast(list[Cell], cells))
        columns[name] = _without_missing(column, has_floats)
    if doubts:
        _, _, name, column, position = min(doubts)
        text = str(column.cell(position))
        _, point, comma, _ = readings[name in counters].get(text) or _thousands(text)
        reason = f"may be {point:g} or {comma:g}. {_ADVICE}"
        raise table.with_columns({name: column}).refusal(name, position, reason)
    return table.with_columns(columns)


def _without(column: Column, words: set[str]) -> Column:
    return column.without(column.where(lambda c: str(c).casefold() in words)) if words else column


def _without_missing(column: Column, has_floats: bool) -> Column:
    words = {text.casefold() for text in column.texts}
    is_setting = not has_floats and not words <= _MISSING | _MAYBE_MISSING
    return _without(column, words & (_MISSING if is_setting else _MISSING | _MAYBE_MISSING))


def _without_nan(counter: Column) -> Column:
    """In a counter, NaN is pandas' empty cell."""
    return _without(counter.without(np.isnan(counter.numbers) & (counter.codes < 0)), {"nan"})


def _composed(cell: Cell) -> Cell:
    """macOS spells accents apart, which would split one name."""
    return unicodedata.normalize("NFC", cell) if isinstance(cell, str) else cell


def _is_label(name: str, column: Column) -> bool:
    if names.bare(name) not in names.KEY:
        return names.may_be_label(name)
    given = {text for text in column.texts if text.casefold() not in _MISSING | _MAYBE_MISSING}
    return any(reading.kind == _Kind.WORD for reading in _read(given, False).values())


def _read(texts: set[str], is_counter: bool) -> _Readings:
    found = dict.fromkeys(filter(_DATE.match, texts), _WORD)  # there may be one in each row
    others = np.array(list(texts - found.keys()), object)
    for start in range(0, len(others), _BATCH):
        arrays = _cast(batch := others[start : start + _BATCH], is_counter)
        readings = map(_Reading, *(arrays[name].tolist() for name in _Reading._fields))
        found.update(zip(batch.tolist(), readings, strict=True))
    return found


def _cast(texts: NDArray[Any], is_counter: bool) -> dict[str, NDArray[Any]]:
    """The columns of `_CAST`. A word gets a second try, without what may be around a number."""
    found = _query(texts)
    if (words := found["kind"] == _Kind.WORD).any():
        bare = (_bare_number(text, is_counter) for text in texts[words])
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


def _marks_in(column: Column, kinds: set[int]) -> set[str]:
    has = {
        ".": column.has_point or _Kind.POINT in kinds,
        ",": column.has_comma or _Kind.COMMA in kinds,
    }
    return {mark for mark in has if has[mark]}


class _Marks(NamedTuple):
    """What tells the decimal mark of `1,234`: its column, or else the file."""

    asked: str | None
    in_column: set[str]
    in_file: set[str]
    is_point_usual: bool
    is_counter: bool

    def possible(self, has_comma: bool) -> set[str]:
        # A list such as "1,2" in another column must not turn this one's 2.345 into 2345.
        usual = {"."} if self.is_point_usual and not has_comma else set()
        return set(self.asked or self.in_column or self.in_file | usual)


def _with_thousands(column: Column, marks: _Marks) -> Column:
    """Those that were cast while the file was read are text again, unless their point is sure."""
    if not (is_open := column.codes == THOUSANDS).any():
        return column
    if marks.possible(has_comma=False) == {"."}:
        return replace(column, codes=np.where(is_open, FLOAT, column.codes))
    numbers, firsts, places = np.unique(column.numbers[is_open], True, True)
    order, codes = np.argsort(firsts), column.codes.astype(np.int32)
    codes[is_open] = len(column.spelled) + np.argsort(order)[places]
    spelled = column.spelled + [f"{number:.3f}" for number in numbers[order].tolist()]
    return replace(column, codes=codes, spelled=spelled)


def _thousands(text: str) -> _Reading:
    return _Reading(_Kind.AMBIGUOUS, float(text), float(text.replace(".", "")), 0)


def _cell(text: str, reading: _Reading, marks: _Marks) -> Cell | None:
    """None if nothing tells its decimal mark."""
    if reading.kind == _Kind.WORD:
        return _composed(text)
    if reading.kind != _Kind.AMBIGUOUS:
        return reading.whole if reading.kind == _Kind.WHOLE else reading.number
    values, possible = {".": reading.number, ",": reading.comma}, marks.possible("," in text)
    if len(possible) != 1 and marks.is_counter:
        possible = {mark for mark, value in values.items() if value.is_integer()}
    return values[possible.pop()] if len(possible) == 1 else None
