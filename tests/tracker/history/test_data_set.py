import json
import re
import secrets
import shutil
import subprocess
import sys

import duckdb
import pytest

from tests.support.command_line import ROOT, CommandLine
from tests.support.desk import Desk
from tests.support.extremes import DIGESTS, write_extremes
from tests.support.history import contents, synced, write_history
from tests.support.s3 import S3Server
from tracker.cli.history import open_history
from tracker.runners.probe.events import UpdateEvent
from tracker.store.views import VIEWS

PAGE = (ROOT / "docs" / "history.md").read_text()


def rows_of_every_view(engine):
    answers = {view.name: engine.ask(f"FROM {view.name}", limit=10**6) for view in VIEWS}
    return {
        name: (answer.columns, answer.types, sorted(map(repr, answer.rows)))
        for name, answer in answers.items()
    }


def round_trip(one, other, address):
    """Every view is the same in the store, in the history and in a store that pulls from it."""
    ids = [run.id for run in one.data.runs()]
    one("publish", "--history", address)
    history = open_history(address)
    expected = rows_of_every_view(synced(one.store))
    assert all(rows for *_, rows in expected.values())
    assert rows_of_every_view(history.views(history.newest())) == expected
    other("pull", "--history", address, *ids)
    assert contents(synced(other.store)) == contents(one.store)


def test_a_folder_holds_every_view_unchanged_wherever_it_lies(one, other, tmp_path):
    write_history(one.data)
    write_extremes(one.data).folder.edit(UpdateEvent(notes="edited"))
    history = tmp_path / "it's [step=1] *"
    round_trip(one, other, str(history))
    moved = history.rename(tmp_path / "moved")
    query = "SELECT max(digest) AS digest, max(norm) AS norm FROM checksums"
    assert one.ask(moved, query) == [{"digest": DIGESTS[-1], "norm": "NaN"}]
    assert len(one.ask(f"file://{moved}", "FROM metrics WHERE value = 'nan'")) == 1


def test_another_fsspec_file_system_holds_the_same(one, other):
    write_extremes(one.data)
    round_trip(one, other, f"memory://{secrets.token_hex(8)}/history")


def test_files_with_other_columns_are_read_by_name(one, history):
    one.finish("older")
    one.finish("current")
    one("publish")
    [file] = history.glob("data/older/*/steps.parquet")
    duckdb.execute(
        f"COPY (SELECT 1 AS unknown, * EXCLUDE (lr) FROM '{file}') TO '{history}/changed.parquet'"
    ).fetchall()
    (history / "changed.parquet").replace(file)
    rows = one.ask(history, "FROM steps")
    assert {(row["run_id"], row["lr"]) for row in rows} == {("older", None), ("current", 0.1)}
    assert "unknown" not in rows[0]


def test_a_damaged_record_is_named_and_the_version_before_it_stands(one, history):
    one.finish("run")
    one("publish")
    [sound] = history.glob("versions/*")
    record = json.loads(sound.read_text())
    damaged = [
        "{",
        "[]",
        json.dumps(record | {"views": {"runs": "../one/runs.parquet"}}),
        json.dumps(record | {"archives": {}}),
    ]
    for number, text in enumerate(damaged, 2):
        sound.with_name(f"run.{number:08d}-00000000.json").write_text(text)
    result = one("runs", "--history", history)
    assert result.stderr.count("is damaged, and is left out.") == len(damaged)
    assert "finished" in result.stdout
    one("tag", "run", "later")
    one("publish")
    assert one.published(history) == {"run": ["later"]}


def test_a_query_over_a_history_only_reads(one, history):
    one.finish("run")
    one("publish")
    assert len(one.ask(history, "SHOW TABLES")) == len(VIEWS)
    copy = f"COPY (FROM runs) TO '{history}/copy.csv'"
    assert "read-only" in one.refusal("sql", "--history", history, copy)


def test_a_bucket_without_its_package_names_the_extra(one, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    assert "`s3` extra" in one.refusal("runs", "--history", "s3://bucket/history")


def test_the_examples_in_the_docs_run(cli, data):
    write_extremes(data).folder.edit(UpdateEvent(name="baseline"))
    shell = re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1]
    script = f'tracker() {{ "$0" -m tracker "$@"; }}\n{shell}'
    subprocess.run(["bash", "-ec", script, sys.executable], cwd=cli.cwd, env=cli.env, check=True)
    assert len(list((cli.cwd / "elsewhere" / "runs").glob("*/*.jsonl"))) == 4

    cli.here("publish", "--force", "--history", str(cli.cwd / "history"))
    [query] = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
    with duckdb.connect(config={"file_search_path": str(cli.cwd)}) as connection:
        assert connection.execute(query).fetchall() == [("_lr=0.1", 4)]


def test_a_run_that_is_removed_as_the_docs_say_is_gone(one, history):
    one.finish("kept")
    one.finish("removed")
    one("publish")
    for record in history.glob("versions/removed.*"):
        record.unlink()
    shutil.rmtree(history / "data" / "removed")
    assert one.published(history).keys() == {"kept"}


@pytest.mark.heavy
def test_a_bucket_holds_the_same_and_a_failure_to_reach_it_is_one_line(one, other, tmp_path):
    write_extremes(one.data)
    write_history(other.data)
    third = Desk(tmp_path / "third")
    with S3Server(tmp_path / "s3") as s3:
        variables = s3.variables | {"TRACKER_HISTORY": s3.url("team/history")}
        first, second, reader = (CommandLine(desk.data) for desk in (one, other, third))
        for process in [line.start("publish", env=variables) for line in (first, second)]:
            _, errors = process.communicate()
            assert (process.returncode, errors) == (0, "")
        other("tag", "long", "--name", "renamed")
        assert second("publish", env=variables).stdout.startswith("Updated renamed (long).")

        where = ("--history", s3.url("team/history/"))
        ids = [run["id"] for run in reader.json("runs", *where, env=variables)]
        reader("pull", *ids, env=variables)
        ours, theirs = contents(synced(one.store)), contents(synced(other.store))
        both = {view: sorted(ours[view] + theirs[view]) for view in ours}
        assert contents(synced(third.store)) == both
        query = ("sql", "--format=csv", "FROM checksums JOIN runs USING (run_id) ORDER BY ALL")
        assert reader(*query, *where, env=variables).stdout == third(*query).stdout

        wrong_key = variables | {"AWS_SECRET_ACCESS_KEY": "wrong"}
        failures = [first("publish", env=wrong_key, code=125)]
    failures.append(first("publish", env=variables, code=125))
    for failure in failures:
        assert re.fullmatch(r"tracker: cannot (read|write in) s3://.*\n", failure.stderr)
