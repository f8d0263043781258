"""Finds projects and runs by W&B's paths."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.reading import filters as filtering
from tracker.reading.errors import ApiError
from tracker.reading.listing import Listing
from tracker.reading.run import ENTITY, NO_PROJECT, Run
from tracker.reading.runs import Runs
from tracker.store import Store, history_rows, run_list


@dataclass(frozen=True)
class Project:
    name: str
    entity: str = ENTITY

    @property
    def path(self) -> list[str]:
        return [self.entity, self.name]


class Api:
    """Reads the runs in `dir`, by default $TRACKER_DIR. Each call sees what has arrived since."""

    default_entity = ENTITY

    def __init__(
        self,
        overrides: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        api_key: str | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Of W&B's arguments, only `overrides["project"]` has a meaning without a server."""
        self._project = (overrides or {}).get("project")
        data = DataFolder(Path(dir).expanduser().absolute()) if dir else None
        self._store = Store(data or DataFolder.from_environment())

    def runs(
        self,
        path: str | None = None,
        filters: Mapping[str, Any] | None = None,
        order: str | None = "+created_at",
        per_page: int = 50,
        include_sweeps: bool = False,
        lazy: bool = True,
    ) -> Runs:
        """The runs of `project` or `entity/project`; without a path, those of every project."""
        filters = filters or {}
        matches, ordered = filtering.predicate(filters), filtering.sorter(order or "+created_at")
        self._store.sync()
        self._warn_of_problems()
        rows = self._store.runs()
        if path := path or self._project:
            projects = sorted({row.project or NO_PROJECT for row in rows})
            project = path if path in projects else path.strip("/").split("/", 1)[-1]
            if project not in projects:
                known = f"has {phrases.listed(projects)}" if projects else "holds no runs"
                raise ApiError(f"there is no project {project!r}: {self._store.data.path} {known}.")
            rows = [row for row in rows if (row.project or NO_PROJECT) == project]
        wants_archived = filtering.mentions(filters, "archived")
        rows = [row for row in reversed(rows) if wants_archived or not row.archived]
        listing = Listing(self._store, [row.id for row in rows])
        return Runs(ordered(filter(matches, (Run(row, listing) for row in rows))), listing)

    def run(self, path: str) -> Run:
        """By `entity/project/id`, `project/id`, or all that the commands take: a name, `latest`."""
        *scope, last = path.strip("/ ").split("/")
        found = self._store.find(partial(history_rows.references, self._store, [path, last]))
        self._warn_of_problems()
        known = list(found.values())
        reference, project = path, None
        if not any(path == row["name"] for row in known):  # a name may hold slashes
            reference = last
            if len(scope) > 2 and scope[-1] == "runs":  # as in a run's URL
                scope.pop()
            project = scope[-1] if scope else None
        known = [
            row
            for row in known
            if project in (None, (row["project"] or NO_PROJECT).rpartition("/")[2])
        ]
        names = {row["run_id"]: row["name"] for row in known}
        imported = (row["run_id"] for row in known if row["wandb_id"] == reference)
        if reference not in names:
            reference = next(imported, reference)
        try:
            run_id = run_list.identify(reference, names, ())
        except UsageError as error:
            raise ApiError(f"in project {project!r}, {error}" if project else str(error)) from None
        return Run(self._store.run(run_id), Listing(self._store, [run_id]))

    def projects(self, entity: str | None = None, per_page: int = 200) -> list[Project]:
        self._store.sync()
        self._warn_of_problems()
        names = {name or NO_PROJECT for name in history_rows.projects(self._store)}
        return [Project(name) for name in sorted(names)]

    def flush(self) -> None:
        """Nothing is kept from one call to the next."""

    def _warn_of_problems(self) -> None:
        for run_id, problem in self._store.problems().items():
            warnings.warn(run_list.unreadable(run_id, problem), stacklevel=3)

    def __repr__(self) -> str:
        return f"<Api {self._store.data.path}>"
