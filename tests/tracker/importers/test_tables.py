import json
import math
from datetime import datetime
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.importing import by_row
from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.source_run import ImportContext, Options
from tracker.importers.tables.runs import runs
from tracker.runners.probe.events import MetricsEvent

CLEAN = """step,timestamp,loss,précision
1,2024-03-25 14:30:00,1234.5,0.125
2000,2024-04-02 09:05:00,-0.5,0.75
"""
FIRST, SECOND = 1711377000.0, 1712048700.0
EXPECTED = [
    MetricsEvent(step=1, time=FIRST, values={"loss": 1234.5, "précision": 0.125}),
    MetricsEvent(step=2000, time=SECOND, values={"loss": -0.5, "précision": 0.75}),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def dated(first, second):
    return CLEAN.replace("2024-03-25 14:30:00", first).replace("2024-04-02 09:05:00", second)


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "quoted semicolons": each_line(lambda line: '"' + line.replace(",", '";"') + '"').replace(
        "timestamp", "Wall time"
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "declared delimiter": "sep=;\n" + EUROPEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "two files with marks, joined": f"\ufeff{HEADER}{ROWS[0]}\ufeff{HEADER}{ROWS[1]}",
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1),
    "quotes after padding": CLEAN.replace(",1234.5", ',   "1,234.5"'),
    "accounting": CLEAN.replace("-0.5", "(0.5)"),
    "other digits": CLEAN.replace("2000", "\uff12\u0660\u0660\u0660"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "letter case": CLEAN.replace("step,timestamp", "STEP,Time Stamp"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Training run, March 2024\nExported by,Ops,2024\n\n" + CLEAN,
    "comments": f"# seed 1, lr 0.1\n{HEADER}{ROWS[0]}# resumed\n{ROWS[1]}",
    "commented header": "# " + CLEAN,
    "repeated header": HEADER + ROWS[0] + HEADER + ROWS[1],
    "padding": CLEAN.replace(",", " ,  "),
    "trailing delimiter": each_line(lambda line: f"{line},"),
    "index column": f",{HEADER}0,{ROWS[0]}1,{ROWS[1]}",
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("2000", '"2,000"'),
    "european thousands": EUROPEAN.replace("1234", "1.234").replace("2000", "2.000"),
    "spaced thousands": EUROPEAN.replace("1234", "1\u00a0234"),
    "percent": CLEAN.replace("0.125", "12.5%").replace("0.75", "75 %"),
    "typeset minus": CLEAN.replace("-0.5", "\u22120.5"),
    "printed tensor": CLEAN.replace("-0.5", "tensor(-0.5000)"),
    "steps as floats": CLEAN.replace("\n1,", "\n1.0,").replace("2000", "2e3"),
    "day first": dated("25/03/2024 14:30", "02/04/2024 09:05"),
    "month first": dated("3/25/24 2:30 PM", "4/2/24 9:05 AM"),
    "dotted dates": dated("25.03.2024 14:30:00", "02.04.2024 09:05:00"),
    "month names": dated("25 Mar 2024 14:30", '"April 2, 2024 9:05 am"'),
    "time zones": dated("2024-03-25T15:30:00+01:00", "Tue Apr 02 2024 11:05:00 GMT+0200"),
    "unix time": dated("1711377000", "1712048700000"),
    "digits only": dated("20240325143000", "202404020905"),
    "settings above": "run,date,lr,seed,note\nbase,2024-01-01,0.1,7,first\n\n" + CLEAN,
    "spreadsheet days": dated("45376.6041666667", "45384.3784722222"),
    "date and time apart": CLEAN.replace("timestamp", "date,time").replace(" ", ","),
    "all at once": ("Résultats;;;\n\n" + EUROPEAN).replace("\n", "\r\n").encode("utf-16"),
}


class Reader:
    def __init__(self, folder):
        self.folder, self.notes = folder, []

    def runs(self, content, name="table.csv", **options):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        context = ImportContext(Options(**options), self.notes.append, lambda _: None)
        return {run.name: list(by_row(run)) for run in runs(path, "table", context)}

    def __call__(self, *args, **options):
        [records] = self.runs(*args, **options).values()
        return [record for record in records if isinstance(record, MetricsEvent)]

    def refusal(self, *args):
        with pytest.raises(UsageError) as refused:
            self(*args)
        return str(refused.value)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader(Path())


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(read, form):
    assert read(SAVED[form]) == EXPECTED
    assert not read.notes


AMBIGUOUS = {
    "comma": ("step;loss\n1;1,234\n", {"decimal": ","}, 1.234),
    "point": ("step;loss\n1;1.234\n", {"decimal": ","}, 1234),
    "colons": ("step:loss\n1:2\n", {"delimiter": ":"}, 2),
    "windows-1252": ("step,loss,é\n1,2,3\n".encode("cp1252"), {"encoding": "cp1252"}, 2),
    "utf-16 without a mark": ("step,loss\n1,2".encode("utf-16-be"), {"encoding": "utf-16-be"}, 2),
    "fraction": ("step,n,loss\n0.5,1,2\n", {"step_column": "N"}, 2),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_a_refusal_names_the_option_that_settles_it(read, case, snapshot):
    content, option, expected = AMBIGUOUS[case]
    assert (message := read.refusal(content)) == snapshot
    assert all(f"--{name.replace('_', '-')}" in message for name in option)
    [row] = read(content, **option)
    assert (row.step, row.values["loss"]) == (1, expected)


def test_a_date_that_may_start_with_day_or_month_is_never_guessed(read, snapshot):
    content = "step,date,loss\n1,01/02/2024,0.5\n"
    assert read.refusal(content) == snapshot
    assert read(content, date_order="mdy")[0].time == 1704153600
    assert read(content, date_order="dmy")[0].time == 1706745600


BROKEN = {
    "empty.csv": "",
    "only-header.csv": "step,loss\n",
    "no-header.csv": "1,2\n3,4\n",
    "extra-cell.csv": "step,loss\n1,0,5\n",
    "two-tables.csv": "step,loss\n1,2\n\nstep,accuracy\n1,3\n",
    "wider-header.csv": "step,loss\n1,2\nstep,loss,lr\n2,1,3\n",
    "same-name.csv": "step,loss,loss\n1,2,3\n",
    "open-quote.csv": 'step,loss\n1,2\n2,"3\n3,4\n',
    "huge-step.csv": f"step,loss\n{2**63},1\n",
    "no-date.csv": "step,date,loss\n1,2024-01-31,1\n2,soon,1\n",
    "cut-line.jsonl": '{"step": 1}\n{"step": 2,\n{"step": 3}\n',
    "no-object.jsonl": '{"step": 1}\n7\n',
    "deep.jsonl": '{"a":' * 40 + "1" + "}" * 40,
    "words.json": "not json",
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_table_is_refused_with_the_cause(read, name, snapshot):
    assert read.refusal(BROKEN[name], name) == snapshot


def test_a_broken_parquet_file_is_refused(read):
    assert "Parquet" in read.refusal("PAR1 and no more", "t.parquet")


NOT_METRICS = {
    "error": "step,loss\n1,2\n2,#DIV/0!\n",
    "unit": "step,loss,took\n1,2,12 ms\n",
    "total": "step,loss\n1,2\nTotal,2\n",
    "cut row": "step,loss,x\n1,2,\n2,0.",
    "no name": "step,loss,\n1,2,3\n",
    "zone": "step,time,loss\n1,2024-03-25 14:30 CET,2\n",
    "no key": "step,key,value\n1,loss,2\n2,,3\n",
    "unused column": "step,key,value,rank\n1,loss,2,0\n",
    "cut line": '{"step": 1, "loss": 2}\n{"step": 2, "lo',
}


@pytest.mark.parametrize("case", NOT_METRICS)
def test_what_is_not_read_as_a_metric_is_named(read, case, snapshot):
    assert read(NOT_METRICS[case], "table.txt") == [
        MetricsEvent(step=1, time=0, values={"loss": 2})
    ]
    assert read.notes == snapshot


@pytest.mark.parametrize("text", ["1_000", "1;234", "12,34,5", "0x10", "9" * 500])
def test_text_that_a_cast_might_take_for_a_number_stays_text(read, text):
    assert read(f'step,loss,x\n1,2,"{text}"\n') == [
        MetricsEvent(step=1, time=0, values={"loss": 2})
    ]


def test_a_step_past_what_a_float_holds_is_exact(read):
    assert read(f"step,loss\n{2**62 + 1},2\n")[0].step == 2**62 + 1


def test_the_last_row_of_a_long_file_settles_the_decimal_mark_of_the_first(read):
    rows = read("step;loss\n" + "".join(f"{n};1,234\n" for n in range(60_000)) + "60000;0,5\n")
    assert [row.values["loss"] for row in rows] == [1.234] * 60_000 + [0.5]


def test_rows_are_counted_where_there_is_no_step(read, snapshot):
    assert [row.step for row in read("loss\n0.5\n0.4\n")] == [0, 1]
    assert read.notes == snapshot


def test_a_duration_called_time_is_a_metric(read):
    assert read("epoch,time\n3,12.5\n") == [MetricsEvent(step=3, time=0, values={"time": 12.5})]
    assert not read.notes


def test_one_that_may_be_a_spreadsheets_date_gets_a_note(read):
    assert read("step,time\n1,45376.5\n")[0].values == {"time": 45376.5}
    [note] = read.notes
    assert '"time" is kept as a metric' in note and 'rename it to "date"' in note


RECORDS = [
    {"step": 1, "timestamp": FIRST, "loss": 1234.5, "précision": 0.125, "gap": None},
    {"step": 2000, "timestamp": "2024-04-02T09:05:00Z", "loss": "-0.5", "précision": 0.75},
]
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        f"# run 7\n{LINES}",
        json.dumps(RECORDS),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps({"log_history": RECORDS, "best_metric": 1}),
        json.dumps({"log_history": RECORDS, "best_metric": 1}, indent=2),
    ],
    ids=["lines", "utf-16", "comment", "list", "indented", "trainer", "trainer indented"],
)
def test_json_reads_like_the_same_table_in_csv(read, content):
    assert read(content, "table.json") == EXPECTED


def test_parquet_reads_like_the_same_table_in_csv(read):
    frame = pandas.DataFrame([{"step": row.step, **row.values} for row in EXPECTED])
    frame["timestamp"] = pandas.to_datetime([FIRST, SECOND], unit="s")
    assert read(frame.to_parquet(), "table.parquet") == EXPECTED


def test_a_chart_saved_from_wandb_gives_a_run_for_each_line(read):
    names = [f"{run} - loss{edge}" for run in "ab" for edge in ("", "__MIN", "__MAX")]
    found = read.runs(f"Step,{','.join(names)}\n5,1,1,1,2,2,2\n")
    assert {name: records[-1] for name, records in found.items()} == {
        "a": MetricsEvent(step=5, time=0, values={"loss": 1}),
        "b": MetricsEvent(step=5, time=0, values={"loss": 2}),
    }


def test_a_download_from_tensorboard_takes_its_run_and_key_from_its_name(read):
    found = read.runs(f"Wall time,Step,Value\n{FIRST},5,0.5\n", "run-base-tag-loss.csv")
    assert found["base"][-1] == MetricsEvent(step=5, time=FIRST, values={"loss": 0.5})


def test_a_table_over_a_limit_is_refused(read, monkeypatch, snapshot):
    monkeypatch.setattr(limits, "TABLE_ROWS", 1)
    files = {"t.csv": CLEAN, "t.jsonl": LINES, "t.json": json.dumps(RECORDS)}
    assert [read.refusal(content, name) for name, content in files.items()] == snapshot


@given(values=st.lists(st.floats(), min_size=1, max_size=5), decimal=st.sampled_from(".,"))
def test_any_float_that_pandas_writes_comes_back_equal(tmp_path_factory, values, decimal):
    frame = pandas.DataFrame({"step": range(len(values) + 1), "x": [0.5, *values]})
    text = frame.to_csv(sep=",;"[decimal == ","], decimal=decimal, na_rep="nan")
    rows = Reader(tmp_path_factory.getbasetemp())(text)
    assert repr([row.values["x"] for row in rows[1:]]) == repr(values)


PIECES = ["step", "date", "key", "value", "run", "1", "0.5", "1e999", "01/02/03", "nan", "Mar", "é"]


@settings(max_examples=300)
@given(
    header=st.sampled_from(["", "step,x\n", "step;date;x\n1;2024-01-01;1\n", "key,value,run\n"]),
    pieces=st.lists(st.sampled_from([*PIECES, *",,,;\n\n\"'%-({[: \0"]), max_size=20),
)
def test_any_text_gives_numbers_or_a_refusal(tmp_path_factory, header, pieces):
    try:
        found = Reader(tmp_path_factory.getbasetemp()).runs(header + "".join(pieces), "any.txt")
    except UsageError as error:
        assert "any.txt" in str(error)
    else:
        assert any(isinstance(record, MetricsEvent) for run in found.values() for record in run)


def test_a_saved_csv_reaches_the_views(tracker):
    Path("results.csv").write_bytes(SAVED["all at once"])
    tracker("import", "results.csv")
    assert tracker.rows("SELECT step, time, value FROM metrics WHERE key = 'loss' ORDER BY 1") == [
        (1, datetime(2024, 3, 25, 14, 30), 1234.5),
        (2000, datetime(2024, 4, 2, 9, 5), -0.5),
    ]


def test_nan_and_infinity_are_kept_and_missing_values_are_not_invented(tracker):
    Path("t.csv").write_text("step,x\n1,NaN\n2,inf\n3,-Infinity\n4,\n5,#N/A\n")
    Path("u.jsonl").write_text(json.dumps({"step": 1, "eval": {"x": math.nan, "y": None}}))
    tracker("import", ".")
    assert tracker.metrics() == [
        *[("t", "x", 1, "nan"), ("t", "x", 2, "inf"), ("t", "x", 3, "-inf")],
        ("u", "eval.x", 1, "nan"),
    ]


def test_a_long_table_gives_a_run_for_each_name_whatever_it_is(tracker):
    Path("t.csv").write_text("Run,Step,Metric,Value\nnone,1,loss,2\n007,1,loss,3\nnone,,best,4\n")
    tracker("import", "t.csv")
    assert tracker.metrics() == [
        ("007", "loss", 1, "3.0"),
        ("none", "best", None, "4.0"),
        ("none", "loss", 1, "2.0"),
    ]


def test_text_that_never_changes_is_config_and_other_text_is_logged(tracker):
    Path("t.csv").write_text("step,loss,optimizer,sample\n1,2,adam,a cat\n2,1,adam,a dog\n")
    tracker("import", "t.csv")
    assert tracker.configs() == {"t": {"optimizer": "adam"}}
    texts = tracker.rows("SELECT step, key, data->>'text' FROM media ORDER BY step")
    assert texts == [(1, "sample", "a cat"), (2, "sample", "a dog")]
