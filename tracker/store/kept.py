"""Answers about runs, kept in memory for as long as the store holds the same rows of those runs."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar, cast

import pandas as pd

from tracker.store.connection import Parameters, Row
from tracker.store.store import Store

T = TypeVar("T")

_MAX_BYTES = 64 << 20
_MAX_ANSWERS = 256
_MAX_RUNS = 10  # an answer about more is kept only while the whole store stays the same


class _Answers:
    """As pickles, whose size is known and which no caller can change. The least recent go first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: OrderedDict[Hashable, tuple[Hashable, bytes]] = OrderedDict()
        self._bytes = 0

    def get(self, question: Hashable, version: Hashable) -> bytes | None:
        with self._lock:
            if question not in self._held or self._held[question][0] != version:
                return None
            self._held.move_to_end(question)
            return self._held[question][1]

    def put(self, question: Hashable, version: Hashable, answer: bytes) -> None:
        with self._lock:
            self._bytes += len(answer) - len(self._held.pop(question, (None, b""))[1])
            self._held[question] = version, answer
            while self._bytes > _MAX_BYTES or len(self._held) > _MAX_ANSWERS:
                self._bytes -= len(self._held.popitem(last=False)[1][1])


_ANSWERS = _Answers()


def answer(store: Store, run_ids: Iterable[str], question: Hashable, find: Callable[[], T]) -> T:
    """What `find` returns, which may depend only on `question` and on these runs."""
    ids = tuple(run_ids)
    version = tuple(map(store.version, ids)) if len(ids) <= _MAX_RUNS else store.version()
    question = store.data.path, ids, question
    if (held := _ANSWERS.get(question, version)) is not None:
        return cast(T, pickle.loads(held))
    found = find()
    _ANSWERS.put(question, version, pickle.dumps(found))
    return found


def frame(
    store: Store, run_ids: Iterable[str], sql: str, parameters: Parameters = ()
) -> pd.DataFrame:
    question = "frame", sql, repr(parameters)
    return answer(store, run_ids, question, lambda: store.frame(sql, parameters))


def rows(store: Store, run_ids: Iterable[str], sql: str, parameters: Parameters = ()) -> list[Row]:
    question = "rows", sql, repr(parameters)
    return answer(store, run_ids, question, lambda: store.rows(sql, parameters))
