import re
import shlex

import duckdb
import pytest

from docs import generate_sql
from tests.support.history import synced, write_history
from tests.support.writing import WrittenRun
from tracker.logs.folder import DataFolder
from tracker.store import Store
from tracker.store.connection import literal

GUIDE = generate_sql.GUIDE.read_text(encoding="utf-8")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The default data folder, as the guide has it."""
    monkeypatch.delenv("TRACKER_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    return DataFolder.from_environment()


def test_the_generated_pages_are_current():
    for path, text in generate_sql.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m docs.generate_sql"


def test_each_way_to_open_the_store_sees_every_step_while_a_notebook_holds_it(
    data, store, sealing, capsys
):
    run = WrittenRun(data).step(3)
    synced(store)
    with duckdb.connect(".tracker/tracker.duckdb", read_only=True) as notebook:
        run.step(2)
        for example in examples("python"):
            exec(example, {})
        assert notebook.execute("SELECT count(*) FROM steps").fetchall() == [(6,)]
    assert capsys.readouterr().out.split() == ["10", "10", "10"]


def test_the_store_can_be_attached_under_any_name(history):
    with duckdb.connect() as connection:
        connection.execute(
            f"ATTACH {literal(history.data.path / 'tracker.duckdb')} AS x (READ_ONLY)"
        )
        assert connection.execute("SELECT max(step) FROM x.checksums").fetchall() == [(8,)]


def test_the_queries_print_what_the_guide_shows(data, cli):
    write_history(data)
    assert examples("console")
    for example in examples("console"):
        command, _, shown = example.partition("\n")
        assert cli.here(*shlex.split(command)[2:]).stdout == shown


def test_the_commands_run(data, cli):
    write_history(data)
    for line in "".join(examples("sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "tracker" and cli.here(*arguments).stdout
    assert [run.name for run in Store(data).runs()] == ["scaled", "long", "short"]
