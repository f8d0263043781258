"""What a run's calls of `define_metric` add up to, for each key."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from tracker.store import kept
from tracker.store.connection import literal
from tracker.store.store import Store


@dataclass(frozen=True)
class Definition:
    step_metric: str | None = None
    step_sync: bool = True
    hidden: bool = False


_FIELDS = [field.name for field in fields(Definition)]
_UNDEFINED = Definition()


class Definitions:
    def __init__(self) -> None:
        self._exact: dict[str, dict[str, Any]] = {}
        self._prefixes: dict[str, dict[str, Any]] = {}

    def add(self, call: dict[str, Any]) -> None:
        known = self._prefixes if call["name"].endswith("*") else self._exact
        name = call["name"].removesuffix("*")
        earlier = {} if call.get("overwrite") else known.get(name, {})
        known[name] = earlier | {key: call[key] for key in _FIELDS if call.get(key) is not None}

    def of(self, key: str) -> Definition:
        """Each setting comes from the key's own definition, or else from the longest glob."""
        if not (self._exact or self._prefixes):
            return _UNDEFINED
        settings: dict[str, Any] = {}
        for prefix in sorted(filter(key.startswith, self._prefixes)):
            settings |= self._prefixes[prefix]
        settings |= self._exact.get(key, {})
        return Definition(**settings)


def definitions(store: Store, run_ids: Collection[str]) -> dict[str, Definitions]:
    """Of each run, from all of its ranks and attempts."""
    found: dict[str, Definitions] = defaultdict(Definitions)
    for row in kept.rows(
        store,
        run_ids,
        f"""SELECT run_id, data FROM events
        WHERE type = 'define_metric' AND run_id IN ({", ".join(map(literal, run_ids))})
        GROUP BY ALL ORDER BY max(time)""",
    ):
        found[row["run_id"]].add(json.loads(row["data"]))
    return found
