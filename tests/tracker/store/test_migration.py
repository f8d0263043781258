import functools
import operator
import shutil
from array import array

import duckdb
import pytest
from alembic.script import ScriptDirectory

from tests.support.history import contents, synced
from tests.support.revisions import later_tracker
from tests.support.writing import WrittenRun
from tracker.store import Store, schema
from tracker.store.files import StoreFiles

COLUMNS = """SELECT table_name, column_name, data_type FROM duckdb_columns()
    JOIN duckdb_tables() USING (table_name, table_oid) WHERE table_name <> 'alembic_version'"""


def test_the_revisions_build_exactly_the_declared_schema(history):
    declared = [(table.name, *column) for table in schema.TABLES for column in table.types.items()]
    assert sorted(history.ask(COLUMNS).rows) == sorted(declared)


def test_the_revisions_file_names_give_alembics_order():
    scripts = ScriptDirectory(schema.MIGRATIONS).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == schema.REVISIONS


@pytest.fixture
def upgrade_tracker(tmp_path, monkeypatch):
    """Makes this process a later tracker, with more revisions."""

    def upgrade(more="SELECT 1"):
        changes = ["ALTER TABLE internal.steps ADD COLUMN energy DOUBLE", more]
        for name, value in later_tracker(tmp_path / "migrations", changes).items():
            monkeypatch.setattr(name, value)

    return upgrade


def test_an_older_store_is_migrated_on_open_and_keeps_its_segments(data, sealing, upgrade_tracker):
    run = WrittenRun(data, ranks=1).step(2)
    before, sealed = contents(synced(Store(data))), set(data.path.rglob("*.parquet"))
    upgrade_tracker()
    store = Store(data)
    assert contents(store) == before
    run.step()
    rows = synced(store).ask("SELECT step, energy FROM internal.all_steps ORDER BY step").rows
    assert rows == [(step, None) for step in range(4)]
    assert sealed < set(data.path.rglob("*.parquet"))


def test_a_migration_that_fails_leaves_the_store_as_it_was(data, cli, upgrade_tracker):
    WrittenRun(data).step().end()
    state = StoreFiles.serving(synced(Store(data)).data).state
    before = state.read_bytes()
    upgrade_tracker(more="DROP TABLE no_such_table")
    error = cli.here("runs", code=125).stderr
    assert "no_such_table" in error and error.count("\n") == 1
    assert state.read_bytes() == before


def with_a_newer_schema(path):
    with duckdb.connect(path) as connection:
        connection.execute("UPDATE internal.alembic_version SET version_num = '9999'")


def with_a_newer_duckdb(path):
    with open(path, "r+b") as file:
        # Its first block: a checksum, four magic bytes, the storage version and more.
        block = bytearray(file.read(4096)[8:])
        block[4:12] = (500).to_bytes(8, "little")
        hashes = (word * 0xBF58476D1CE4E5B9 % 2**64 for word in array("Q", block))
        file.seek(0)
        file.write(functools.reduce(operator.xor, hashes, 5381).to_bytes(8, "little") + block)


@pytest.mark.parametrize("rewrite", [with_a_newer_schema, with_a_newer_duckdb])
def test_a_newer_store_is_refused_and_left_as_it_is(data, cli, tmp_path, rewrite):
    def stored():
        return {path: path.read_bytes() for path in state.parent.rglob("*") if path.is_file()}

    run = WrittenRun(data).step()
    state = StoreFiles.serving(synced(Store(data)).data).state
    rewrite(shutil.copy(state, tmp_path / "newer.duckdb"))
    (tmp_path / "newer.duckdb").replace(state)
    before, logs = stored(), run.step().end().folder.logs()
    for command in (
        *(["runs"], ["sql", "SELECT 1"], ["rebuild"], ["tag", run.id, "a"]),
        *(["delete", run.id, "--yes"], ["prune", "--older-than", "0s", "--yes"]),
    ):
        error = cli.here(*command, code=125).stderr
        assert "newer tracker" in error and error.count("\n") == 1
    if rewrite is with_a_newer_schema:
        assert cli("run", "--", "echo", "trained").stdout == "trained\n"
    assert (stored(), run.folder.logs()) == (before, logs)
