"""What one attempt of a run was started with: its config, code, packages and environment."""

import json
import shlex

from tracker.analysis import phrases
from tracker.analysis.changes import Setup, file_order
from tracker.errors import UsageError
from tracker.runners.probe.events import Package, SourceFile
from tracker.runners.probe.flatten import flatten
from tracker.store import run_list
from tracker.store.connection import Row, literal
from tracker.store.store import Store

_FROM_PROVENANCE = {"commit": "git_commit", "branch": "git_branch", "host": "host", "folder": "cwd"}


def recorded_attempts(store: Store, run_id: str) -> list[int]:
    of_run = f"WHERE run_id = {literal(run_id)}"
    rows = store.rows(
        f"""SELECT attempt FROM internal.all_sources {of_run}
        UNION SELECT attempt FROM internal.all_environment {of_run} ORDER BY attempt"""
    )
    return [row["attempt"] for row in rows]


def setup_of(store: Store, run_id: str, attempt: int | None = None) -> Setup:
    """By default, of the last attempt that recorded anything."""
    of_run = f"run_id = {literal(run_id)}"
    runs = store.rows(f"SELECT name, command, config, provenance FROM runs WHERE {of_run}")
    if not runs:
        store.assessment(run_id)  # raises the reason, if the run cannot be read
        raise run_list.unknown(run_id)
    run, attempts = runs[0], recorded_attempts(store, run_id)
    if attempt is None:
        attempt = max(attempts, default=0)
    elif attempt not in (attempts or [0]):
        known = phrases.spans(attempts) or "none"
        raise UsageError(f"run {run_id} recorded nothing of attempt {attempt}; it has: {known}.")
    own = f"WHERE {of_run} AND attempt = {attempt:d}"
    files = store.rows(f"SELECT path, role, digest, text, note FROM sources {own}")
    packages = store.rows(f"SELECT name, version, source FROM packages {own} ORDER BY name")
    values = store.rows(f"SELECT key, value FROM environment {own} ORDER BY key[1] = '$', key")
    others = store.rows(
        f"""WITH files AS (SELECT attempt, path, digest FROM internal.all_sources WHERE {of_run}
            QUALIFY 1 = row_number() OVER (PARTITION BY attempt, path ORDER BY time DESC))
        SELECT DISTINCT other.attempt FROM files AS own JOIN files AS other USING (path)
        WHERE own.attempt = {attempt:d} AND own.digest != other.digest ORDER BY ALL"""
    )
    # A restart by torchrun has the diff of the launch before it.
    diffs = store.rows(
        f"""SELECT git_commit, path, diff AS text, note FROM internal.all_diffs
        WHERE {of_run} AND attempt <= {attempt:d} QUALIFY time = max(time) OVER () ORDER BY path"""
    )
    changed = {
        row["path"]: SourceFile(path=row["path"], text=row["text"], note=row["note"])
        for row in diffs
        if row["path"] is not None
    }
    provenance = json.loads(run["provenance"] or "{}")
    # The description is that of the last launch.
    launch = _launch(run, provenance) if attempt == max(attempts, default=0) else {}
    if diffs:
        launch["commit"] = diffs[0]["git_commit"]
        launch["uncommitted"] = phrases.listed(list(changed), 8) or "nothing"
    return Setup(
        run_id=run_id,
        name=run["name"],
        attempt=attempt,
        attempts=attempts,
        other_code=[row["attempt"] for row in others],
        is_imported="imported" in provenance,
        config=dict(flatten(json.loads(run["config"] or "{}"))),
        launch=launch,
        files={
            one.path: one for one in sorted((SourceFile(**row) for row in files), key=file_order)
        },
        uncommitted=changed if diffs else None,
        packages=[Package(**row) for row in packages],
        environment={row["key"]: row["value"] for row in values},
    )


def _launch(run: Row, provenance: Row) -> dict[str, str]:
    facts = {"command": shlex.join(run["command"] or ())}
    facts |= {name: provenance.get(key, "") for name, key in _FROM_PROVENANCE.items()}
    if "git_dirty" in provenance:
        facts["uncommitted"] = "some changes" if provenance["git_dirty"] else "nothing"
    return {name: str(value) for name, value in facts.items() if value}
