import csv
import io
import json
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.scripts import warnings
from tests.support.writing import WrittenRun
from tracker import Histogram, Image, Table
from tracker.runners.probe import limits
from tracker.runners.probe.instruments.script.wandb_media import WandbMedia
from tracker.store import Store
from tracker.store.logged_tables import TableQuery, table_page, write_table

TOKEN = "hf_" + "aB3" * 12


def log(run, table, step=0, key="t", rank=0):
    for event in table.events(key, step, run.folder.path):
        run.ranks[rank].write(event)


def synced(data):
    store = Store(data)
    store.sync()
    return store


def column(store, run, name, step=0, **options):
    page = table_page(store, TableQuery(run.id, "t", step, **options), 0, 100)
    return [row.cells.get(name) for row in page.rows]


def test_a_script_logs_tables_that_sql_reads_as_rows(scripts):
    done = scripts.python(f"""
        import pandas as pd
        import tracker as wandb

        wandb.init()
        chat = [{{"role": "user", "content": "my key is {TOKEN}"}}]
        frame = pd.DataFrame({{"prompt": [chat, "b"], "reward": [0.5, float("nan")]}})
        wandb.log({{"completions": wandb.Table(dataframe=frame), "loss": 1.0}})
        wandb.log({{"completions": frame.assign(password="hunter22", token="the")}})
    """)
    assert warnings(done) == []
    rows = synced(scripts.data).rows("""SELECT step, number, cells.prompt[0]->>'content' AS said,
        cells.reward::DOUBLE::TEXT AS reward,
        cells->>'password' AS password, cells->>'token' AS token
        FROM table_rows WHERE key = 'completions' ORDER BY ALL""")
    assert [tuple(row.values()) for row in rows] == [
        (0, 0, "my key is ***", "0.5", None, None),
        (0, 1, None, "nan", None, None),
        (1, 0, "my key is ***", "0.5", "***", "the"),
        (1, 1, None, "nan", "***", "the"),
    ]


def test_a_table_is_built_and_read_as_in_wandb():
    table = Table(columns=["a", "b"], data=np.array([[1, 2], [3, 4]]))
    table.add_data(5, 6)
    table.add_column("c", ["x", "y", "z"])
    table.add_computed_columns(lambda index, row: {"sum": row["a"] + row["b"] + index})
    assert table.get_column("sum") == [3, 8, 13]
    assert table.get_column("a", convert_to="numpy").tolist() == [1, 3, 5]
    assert list(table.iterrows())[2] == (2, [5, 6, "z", 13])
    assert Table(data=table.get_dataframe()).data == table.data
    assert Table().columns == ["Input", "Output", "Expected"]
    with pytest.raises(ValueError, match="2 values"):
        table.add_data(1, 2)
    with pytest.raises(ValueError, match="does not fit 3 rows"):
        table.add_column("d", [1])


def test_any_cell_becomes_json(tmp_path):
    loop = []
    loop.append(loop)
    cells = [
        (torch.tensor([[1.5, 2]], dtype=torch.bfloat16, requires_grad=True), [[1.5, 2]]),
        (torch.tensor(3), 3),
        (np.bool_(True), True),
        (np.str_("é\ud800"), "é?"),
        (np.datetime64("2026-01-02T00:00:00", "ns"), "2026-01-02T00:00:00.000000000"),
        (pd.NA, None),
        (2**70, str(2**70)),
        ({1: (np.float32(0.5), None)}, {"1": [0.5, None]}),
        (Histogram([0, 1], num_bins=1), {"edges": [0, 1], "counts": [2]}),
        (loop, "<list>"),
        (torch.zeros(10**6), "<Tensor>"),
        (Image("no such file"), "<Image>"),
    ]
    table = Table(["x"] * len(cells), [[given for given, _ in cells]])
    (event,) = table.events("t", 0, tmp_path)
    assert event.rows == [[stored for _, stored in cells]]
    assert event.columns[:3] == ["x", "x_1", "x_2"]


def test_a_long_table_takes_several_events_up_to_the_limit(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(limits, "TABLE_ROWS", 25)
    table = Table(["n", "text"], [[n, "x" * 100_000] for n in range(30)])
    events = list(table.events("long", 0, tmp_path))
    assert [(event.first_row, len(event.rows)) for event in events] == [(0, 11), (11, 11), (22, 3)]
    assert "only the first 25 rows of table 'long'" in capfd.readouterr().err


def test_an_incremental_table_logs_each_row_once_and_shows_all_so_far(data):
    run, table = WrittenRun(data, ranks=1), Table(["n"], log_mode="INCREMENTAL")
    for step in range(3):
        table.add_data(step)
        log(run, table, step)
    store = synced(data)
    assert store.rows("SELECT list(number ORDER BY step) AS n FROM table_rows") == [
        {"n": [0, 1, 2]}
    ]
    assert column(store, run, "n", step=1) == [1, 0]


def test_rows_are_searched_sorted_and_downloaded_whatever_their_columns_are_called(data):
    names = ["a/b~0", "$.x", "*", "", "it's \"", "0", "=cmd"]
    values = [10, math.nan, 9, None, "text", -math.inf]
    run = WrittenRun(data, ranks=2)
    log(run, Table(["n"], [["of an attempt that was repeated"]]))
    run.start(2)
    for step, name in enumerate(names):
        log(run, Table([name], [[value] for value in values]), step)
    log(run, Table(["n"], [["=1+1 Ünï\nnext"], [{"role": "100%"}]]), 9, rank=1)
    store = synced(data)
    for step, name in enumerate(names):
        assert column(store, run, name, step, sort=name)[:4] == ["-Infinity", 9, 10, "text"]
        down = column(store, run, name, step, sort=name, descending=True)
        assert down == [10, 9, "-Infinity", "text", "NaN", None]
    assert column(store, run, "n", None, containing="üNÏ") == ["=1+1 Ünï\nnext"]
    assert column(store, run, "n", None, containing="0%") == [{"role": "100%"}]
    assert column(store, run, "n", None, containing="cmd\0'") == []
    assert column(store, run, "n", 9, ranks=[0]) == []
    write_table(store, TableQuery(run.id, "t", 9), file := io.StringIO())
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [
        ["n", "_step", "_rank"],
        ["'=1+1 Ünï\nnext", "9", "1"],
        [json.dumps({"role": "100%"}), "9", "1"],
    ]


def test_each_new_incremental_table_of_the_wandb_client_starts_at_its_first_row(tmp_path):
    fields = {"__module__": "wandb.sdk", "log_mode": "INCREMENTAL", "columns": ["n"]}
    kind, events = type("Table", (), fields), []
    media = WandbMedia(
        SimpleNamespace(
            keys=SimpleNamespace(admits=bool),
            probe=SimpleNamespace(log=SimpleNamespace(folder=tmp_path)),
            record_media=events.append,
        )
    )
    for step in range(5):
        table = kind()  # most often at the address of the last
        table.data = [[step]]
        media.record([("t", table)], step)
        del table
    assert [event.rows for event in events] == [[[step]] for step in range(5)]
