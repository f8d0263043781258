import gzip
import os
import pty
import zipfile
from pathlib import Path

import pytest

from tracker.runners.probe.events import UpdateEvent

TABLE = "step,loss\n1,2\n1,2\n2,nan\n"
VALUES = [("t", "loss", 1, "2.0"), ("t", "loss", 1, "2.0"), ("t", "loss", 2, "nan")]


@pytest.fixture
def table(tracker):
    path = Path("t.csv").absolute()
    path.write_text(TABLE)
    return path


def test_importing_twice_adds_nothing(tracker, table):
    [first] = tracker.imports("t.csv")
    assert (first["name"], first["new"], first["changed"]) == ("t", True, True)
    before = tracker.files()
    assert tracker.imports(table, ".") == [first | {"new": False, "changed": False}] * 2
    assert tracker.files() == before
    assert tracker.metrics() == VALUES


def test_a_file_that_has_grown_adds_its_new_rows_and_moves_the_summary(tracker, table, snapshot):
    said = [tracker("import", table).stdout]
    table.write_text(f"{TABLE}3,0.5\n")
    said += [tracker("import", table, *more).stdout for more in ([], ["--tag", "a"], [])]
    assert "".join(said).replace(tracker.data.runs()[0].id, "ID") == snapshot
    assert tracker.metrics() == [*VALUES, ("t", "loss", 3, "0.5")]
    assert tracker.rows("SELECT summary->>'loss' FROM runs") == [("0.5",)]


def test_another_experiment_written_to_the_same_path_is_another_run(tracker, table, snapshot):
    [first] = tracker.imports(table)
    table.write_text("step,loss\n1,7\n")
    assert tracker("import", "t.csv").stderr == snapshot
    [second] = tracker.imports(table)
    assert not second["changed"]
    counts = dict(tracker.rows("SELECT run_id, count(*) FROM metrics GROUP BY ALL"))
    assert counts == {first["id"]: 3, second["id"]: 1}


def test_a_deleted_run_can_be_imported_again(tracker, table):
    tracker("import", table)
    tracker("delete", "t", "--yes")
    assert tracker.metrics() == []
    tracker("import", table)
    assert tracker.metrics() == VALUES


def test_options_describe_the_run_and_outlast_a_later_import(tracker, table):
    tracker("import", table, "--name", "old", "--project", "ocr", "--tag", "a", "--tag", "b")
    table.write_text(f"{TABLE}3,0.5\n")
    tracker("import", table)
    assert tracker.rows("SELECT name, project, tags FROM runs") == [("old", "ocr", ["a", "b"])]


@pytest.mark.parametrize(("last", "errors"), [("0.5", 0), ("nan", 1)])
def test_an_imported_run_has_finished_and_is_checked_for_nan(tracker, table, last, errors):
    table.write_text(TABLE.replace("nan", last))
    tracker("import", table)
    rows = tracker.rows("SELECT status, steps, errors, warnings FROM runs")
    assert rows == [("finished", 2, errors, 0)]


def test_edits_outlast_a_later_import(tracker, table):
    tracker("import", table, "--tag", "a")
    tracker.data.runs()[0].edit(UpdateEvent(name="mine", remove_tags=["a"]))
    table.write_text(f"{TABLE}3,0.5\n")
    tracker("import", table)
    assert tracker.rows("SELECT name, tags FROM runs") == [("mine", [])]


def test_a_refused_file_leaves_no_half_run_and_the_others_are_imported(tracker, table):
    Path("bad.csv").write_text("step,loss\n1,2\n2,3,4\n")
    result = tracker("import", "bad.csv", table, code=2)
    assert "bad.csv, line 3" in result.stderr
    assert tracker.metrics() == VALUES
    assert len(list((tracker.data.path / "runs").iterdir())) == 1


def test_a_search_passes_over_tables_that_are_not_metrics_and_ends_in_a_loop(
    tracker, table, snapshot
):
    Path("iris.csv").write_text("length,width\n5.1,3.5\n")
    Path("loop").symlink_to(".")
    assert tracker("import", ".").stderr == snapshot
    assert tracker.metrics() == VALUES


def test_a_search_leaves_out_the_data_folder(tracker, table):
    tracker("import", table)
    assert not tracker("import", tracker.data.path.parent).stderr
    assert len(tracker.data.runs()) == 1


def test_what_cannot_be_imported_gets_one_sentence(tracker, snapshot):
    Path("empty").mkdir()
    Path("t.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    Path("model.pt").write_bytes(bytes(range(128, 256)))
    os.mkfifo("pipe")
    for name, member in {"book.xlsx": "xl/workbook.xml", "logs.zip": "t.csv"}.items():
        with zipfile.ZipFile(name, "w") as file:
            file.writestr(member, TABLE)
    names = ["missing", *sorted(os.listdir())]
    assert [tracker.refusal("import", name) for name in names] == snapshot
    assert not tracker.data.runs()


def test_a_name_cannot_send_commands_to_the_terminal(tracker):
    Path("t.csv").write_text("run,step,loss\n\x1b]0;title\x07,1,2\n")
    assert r" \x1b]0;title\x07 (" in tracker("import", "t.csv").stdout


def test_imports_at_the_same_time_add_each_value_once(tracker, table, cli):
    table.write_text("step,loss\n" + "".join(f"{step},1\n" for step in range(5000)))
    for process in [cli.start("import", table) for _ in range(2)]:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert tracker.rows("SELECT count(*) FROM metrics") == [(5000,)]


def test_a_terminal_gets_a_progress_bar(table, cli):
    screen, terminal = pty.openpty()
    cli("import", table, stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file:
        while b"100%" not in shown:
            shown += file.read(4096)
    assert b"Importing" in shown
