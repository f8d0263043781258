import csv
import io
import json

import pytest

from tests.support.writing import WrittenRun
from tracker.cli import sql


@pytest.fixture
def ask(cli, data):
    WrittenRun(data, "=cmd()\x1b[2J", config={"lr": 0.1}).step(loss=float("nan")).end()
    return lambda form, query, **options: cli.here("sql", "--format", form, query, **options)


def test_json_is_a_list_of_objects_that_a_strict_parser_reads(ask):
    query = """SELECT config, loss, -1 / 0.0 AS low, [loss] AS list, 1.50 AS n, 2 AS n,
        TIMESTAMP '2024-01-02 03:04:05' AS time, '[1,]'::JSON AS lenient, NULL AS nothing
        FROM runs JOIN steps USING (run_id) WHERE rank = 0"""
    assert json.loads(ask("json", query).stdout, parse_constant=pytest.fail) == [
        {
            "config": {"lr": 0.1},
            "loss": "NaN",
            "low": "-Infinity",
            "list": ["NaN"],
            "n": 1.5,
            "n_1": 2,
            "time": "2024-01-02T03:04:05+00:00",
            "lenient": "[1,]",
            "nothing": None,
        }
    ]
    assert json.loads(ask("json", "FROM metrics").stdout) == []


def test_csv_keeps_numbers_exact_and_text_as_text(ask):
    query = "SELECT name, -0.1::DOUBLE / 3 AS x, 'a,\"b\"\r' AS t, [1, 2] AS l, NULL AS n FROM runs"
    printed = ask("csv", query).stdout_bytes.decode()
    assert printed.startswith("name,x,t,l,n\n")
    assert list(csv.reader(io.StringIO(printed, newline="")))[1:] == [
        ["'=cmd()\x1b[2J", repr(-0.1 / 3), 'a,"b"\r', "[1, 2]", ""]
    ]


def test_a_table_spells_out_control_characters_and_says_when_it_is_cut(ask, monkeypatch):
    monkeypatch.setattr(sql, "MAX_ROWS", 1)
    done = ask("table", "SELECT name, loss FROM runs JOIN steps USING (run_id)")
    assert done.stdout.split() == ["name", "loss", "=cmd()\\x1b[2J", "nan"]
    assert "first 1 row;" in done.stderr


def test_a_large_answer_comes_whole_or_not_at_all(ask):
    query = "SELECT range AS n FROM range(25000)"
    assert json.loads(ask("json", query).stdout) == [{"n": n} for n in range(25_000)]
    assert ask("csv", query).stdout.split() == ["n", *map(str, range(25_000))]
    late = "SELECT if(range = 150000, error('late'), repeat('x', 200)) FROM range(150001)"
    failed = ask("json", late, code=2)
    assert failed.stdout == "" and "late" in failed.stderr and failed.stderr.count("\n") == 1


def test_a_query_is_read_from_standard_input_as_any_editor_saves_it(ask):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        saved = "-- a note\r\nSELECT 'é' AS e;\r\n".encode(encoding)
        assert json.loads(ask("json", "-", input=saved).stdout) == [{"e": "é"}]
    assert "UTF-8" in ask("json", "-", input="SELECT 'é'".encode("cp1252"), code=2).stderr
