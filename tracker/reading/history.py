"""Turns the store's single values into W&B's rows of history."""

import functools
import json
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from tracker.reading.errors import ApiError
from tracker.reading.listing import Listing
from tracker.store import RunRow, history_rows
from tracker.store.history_rows import Selection, Stream
from tracker.store.metric_definitions import definitions

_STREAMS = {
    "default": Stream.LOGGED,
    "steps": Stream.STEPS,
    "system": Stream.SYSTEM,
    "events": Stream.SYSTEM,  # W&B's older name
}
_OWN_KEYS = ("_step", "_runtime", "_timestamp", "_attempt", "_rank")


@dataclass(frozen=True)
class Request:
    selection: Selection  # of no run yet
    samples: int | None
    own_keys: Sequence[str] | None  # None where no keys were named

    @classmethod
    def checked(
        cls,
        samples: int | None,
        keys: Sequence[str] | None,
        x_axis: str,
        stream: str,
        **limits: int | None,
    ) -> Self:
        if stream not in _STREAMS:
            raise ApiError(f"stream is 'default', 'steps' or 'system', not {stream!r}.")
        named = [] if keys is None else list(keys)
        if isinstance(keys, str) or not all(isinstance(key, str) for key in named):
            raise ApiError(f"keys is a list of strings, not {keys!r}.")
        if (samples := _whole("samples", samples)) is not None and samples < 1:
            raise ApiError(f"samples is at least 1, or None for every row; not {samples}.")
        if _STREAMS[stream] is Stream.SYSTEM and x_axis == "_step":
            x_axis = "_runtime"
        named = list(dict.fromkeys([x_axis, *named])) if named else []
        logged = [key for key in named if key not in _OWN_KEYS]
        whole: dict[str, Any] = {name: _whole(name, limit) for name, limit in limits.items()}
        own_keys = [key for key in named if key in _OWN_KEYS] if named else None
        return cls(Selection((), _STREAMS[stream], logged, **whole), samples, own_keys)

    def selections(self, listing: Listing, runs: Sequence[RunRow]) -> list[Selection]:
        """One for each set of x axes that the runs have defined for the keys."""
        listing.refresh(runs)
        ids, keys = [run.id for run in runs], self.selection.keys
        restarted = [run_id for run_id in ids if listing.origins[run_id]["attempts"] > 1]
        wanted = replace(self.selection, run_ids=ids, restarted=restarted)
        if len(keys) < 2 or not ids:
            return [wanted]
        defined, by_axes = definitions(listing.store, ids), defaultdict(list)
        for run_id in ids:
            axes = {one.step_metric for one in map(defined[run_id].of, keys) if one.step_sync}
            by_axes[tuple(key for key in keys if key in axes)].append(run_id)
        return [replace(wanted, run_ids=own, carried=axes) for axes, own in by_axes.items()]

    def fallback(self, listing: Listing, unanswered: set[str]) -> list[Selection]:
        """A run that logged none of the keys is answered from the steps that the probe saw."""
        if self.selection.stream is not Stream.LOGGED or not unanswered:
            return []
        whole = Selection(sorted(unanswered), Stream.LOGGED, self.selection.keys)
        silent = sorted(unanswered - history_rows.having_values(listing.store, whole))
        return [replace(self.selection, run_ids=silent, stream=Stream.STEPS)] if silent else []


def _whole(name: str, value: Any) -> int | None:
    try:
        is_whole_float = isinstance(value, float) and value.is_integer()  # such as 1e6
        return None if value is None else operator.index(int(value) if is_whole_float else value)
    except TypeError:
        raise ApiError(f"{name} is a whole number, not {value!r}.") from None


class History:
    """Rows of history. It holds only the values that exist, so a logged NaN is not a gap."""

    def __init__(
        self, listing: Listing, runs: Sequence[RunRow], request: Request, values: pd.DataFrame
    ) -> None:
        is_first = (values["row"].diff() != 0) | (values["run_id"] != values["run_id"].shift())
        rows = values[is_first]
        self._row = is_first.to_numpy(bool).cumsum() - 1
        self._values = values
        self._keys = request.selection.keys
        # `keys=["_runtime"]` selects no key, which to the store means every key.
        self._has_values = bool(self._keys) or request.own_keys is None
        self.run_ids = rows["run_id"].to_numpy(object)
        started = {run.id: run.started_at.timestamp() for run in runs if run.started_at}
        own = {
            "_step": rows["step"],
            "_runtime": rows["time"] - rows["run_id"].map(started).astype(float),
            "_timestamp": rows["time"],
            "_attempt": rows["attempt"],
            "_rank": rows["rank"],
        }
        is_system = request.selection.stream is Stream.SYSTEM
        usual = [*(["_rank"] if is_system else ["_step"]), "_runtime", "_timestamp"]
        if request.own_keys is None and any(listing.origins[r.id]["attempts"] > 1 for r in runs):
            usual.append("_attempt")
        shown = usual if request.own_keys is None else request.own_keys
        self.own = {key: own[key].to_numpy() for key in shown}

    @classmethod
    def read(cls, listing: Listing, runs: Sequence[RunRow], request: Request) -> Self:
        fetch = functools.partial(history_rows.values, listing.store, samples=request.samples)
        found = list(map(fetch, request.selections(listing, runs)))
        answered = {run_id for frame in found for run_id in frame["run_id"].unique()}
        found += map(fetch, request.fallback(listing, {run.id for run in runs} - answered))
        values = pd.concat([frame for frame in found if len(frame)] or found[:1])
        if len(runs) > 1:
            place = {run.id: index for index, run in enumerate(runs)}
            values = values.sort_values("run_id", key=lambda ids: ids.map(place), kind="stable")
        return cls(listing, runs, request, values)

    @classmethod
    def scan(cls, listing: Listing, run: RunRow, request: Request) -> Iterator[dict[str, Any]]:
        [selection] = request.selections(listing, [run])
        if not (pages := history_rows.pages(listing.store, selection)):
            for probed in request.fallback(listing, {run.id}):
                pages = history_rows.pages(listing.store, probed)
        for page in pages:
            yield from cls(
                listing, [run], request, history_rows.values(listing.store, page)
            ).records()

    def records(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in self.run_ids]
        for key, column in self.own.items():
            for row, value in zip(rows, column.tolist(), strict=True):
                row[key] = value
        if self._has_values:
            keys, values = self._values["key"].tolist(), self._values["value"].tolist()
            for index, key, value in zip(self._row.tolist(), keys, values, strict=True):
                rows[index][key] = value
            for index, key, value in self._media():
                rows[index][key] = value
        return rows

    def frame(self) -> pd.DataFrame:
        own = pd.DataFrame(self.own, index=pd.RangeIndex(len(self.run_ids)))
        # Not a pivot in SQL, where `Loss` and `loss` would be one column.
        keys = pd.Index(self._keys or sorted(self._values["key"].unique()))
        if keys.empty or not self._has_values:
            return own
        cells = np.full((len(own), len(keys)), np.nan)
        cells[self._row, keys.get_indexer(pd.Index(self._values["key"]))] = self._values["value"]
        frame = pd.DataFrame(cells, columns=keys)
        objects: dict[str, Any] = {}
        for index, key, value in self._media():
            if key not in objects:
                objects[key] = frame[key].to_numpy(object)
            objects[key][index] = value
        for key, column in objects.items():
            frame[key] = column
        return pd.concat([own.drop(columns=keys, errors="ignore"), frame], axis="columns")

    def _media(self) -> Iterator[tuple[int, str, Any]]:
        is_media = self._values["kind"].notna().to_numpy()
        media = self._values.loc[is_media, ["key", "kind", "data"]].itertuples(index=False)
        for index, (key, kind, data) in zip(self._row[is_media], media, strict=True):
            yield index, key, _media_value(kind, json.loads(data))


def _media_value(kind: str, data: dict[str, Any]) -> Any:
    """In the form that W&B gives it."""
    if kind == "text":
        return data.get("text")
    if kind == "histogram":
        return {"_type": kind, "bins": data.get("edges"), "values": data.get("counts")}
    fields = {name: data[name] for name in ("caption", "columns") if name in data}
    path = {"path": data["file"]} if "file" in data else {}
    return {"_type": f"{'plotly' if kind == 'figure' else kind}-file", **path, **fields}
