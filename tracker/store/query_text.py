"""Reads a user's query token by token, and gives it the ids of the runs that it looks up."""

import contextlib
import re
from itertools import pairwise
from typing import NamedTuple

import duckdb

from tracker.store.connection import Connection, literal, utf8

# DuckDB's parser takes these for spaces, and its tokenizer for letters.
_SPACES = re.compile("[\xa0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]")
_LOOKUP = re.compile(r'(where|and|on) (\S+ \. )?"?run_id"? = \( (select|from) $')
# What may be the name of a common table expression.
_DEFINED = re.compile(r'(?:with|recursive|,) "?(\w+)"? (?=as |\()')


class _Token(NamedTuple):
    start: int  # in bytes
    word: str


def _tokens(query: str) -> list[_Token]:
    text = utf8(_SPACES.sub(lambda space: " " * len(space[0].encode()), query))
    found = [*duckdb.tokenize(text.decode()), (len(text), None)]
    return [
        _Token(start, text[start:end].decode().strip().lower())
        for (start, kind), (end, _) in pairwise(found)
        if kind not in (duckdb.token_type.comment, duckdb.token_type.string_const)
    ]


def _joined(tokens: list[_Token]) -> str:
    return "".join(f"{token.word} " for token in tokens)


def words(query: str) -> str:
    """The query's tokens in lower case with a space after each, less its comments and strings."""
    return _joined(_tokens(query))


def with_run_ids(connection: Connection, query: str) -> str:
    """With the id in the place of each `run_id = (SELECT …)` that can be answered on its own.

    DuckDB hands a constant to every table under a view, and a subquery's result to only one.
    """
    tokens, text = _tokens(query), bytearray(utf8(query))
    defined = set(_DEFINED.findall(_joined(tokens)))
    opened: list[int] = []
    for last, token in enumerate(tokens):
        if token.word == "(":
            opened.append(last)
        elif token.word == ")" and opened:
            first = opened.pop()
            if not _LOOKUP.search(_joined(tokens[max(0, first - 5) : first + 2])):
                continue
            start, end = tokens[first].start, token.start + 1
            if defined.isdisjoint(one.word.strip('"') for one in tokens[first:last]):
                text[start:end] = _answer(connection, bytes(text[start:end]))
    return text.decode()


def _answer(connection: Connection, subquery: bytes) -> bytes:
    """Of the same length and lines, so that an error still points to its place."""
    with contextlib.suppress(duckdb.Error):  # it needs the rest of the query, or is wrong
        [(run_id,)] = connection.execute(f"SELECT {subquery.decode()}").fetchall()
        if type(run_id) is str and run_id.isprintable():
            found, blank = f"({literal(run_id)})".encode(), re.sub(rb"[^\n]", b" ", subquery)
            if (room := b" " * len(found)) in blank:
                return blank.replace(room, found, 1)
    return subquery
