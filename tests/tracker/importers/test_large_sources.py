"""Sources that span many blocks, and whose numbers are packed."""

import struct
from pathlib import Path

import pytest

from tracker.importers import text, tfevents
from tracker.importers.tables import csv_rows

LOSSES = "SELECT step, value FROM metrics WHERE key = 'loss' ORDER BY step, value"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 512)
    monkeypatch.setattr(csv_rows, "_BYTES_A_COLUMN", 1)
    monkeypatch.setattr(tfevents, "_READ", 1000)


def table(steps, odd=None):
    rows = ((odd or {}).get(step, f"{step},{step / 8},a") for step in steps)
    return "step,loss,note\n" + "".join(f"{row}\n" for row in rows)


def test_odd_rows_among_plain_ones_are_read_as_they_are_alone(tracker):
    quote = '700,87.5,"' + "1,2,3\n" * 300 + '"'
    odd = {400: "400,50", 500: "# note\n\nstep,loss,note\n500, 62.5,a", 700: quote}
    Path("t.csv").write_text(table(range(1000), odd))
    tracker("import", "t.csv")
    assert tracker.rows(LOSSES) == [(step, step / 8) for step in range(1000)]


@pytest.mark.parametrize(
    ("row", "said"), [("900,1,a,b", "line 902: 4 cells"), ('900,1,"a', "after line 901 is never")]
)
def test_a_refusal_names_a_line_far_down(tracker, row, said):
    Path("t.csv").write_text(table(range(1000), {900: row}))
    assert said in tracker.refusal("import", "t.csv")


def test_only_the_header_of_a_plain_file_goes_through_pythons_reader(tracker, monkeypatch):
    split, lines = [], csv_rows.lines
    monkeypatch.setattr(csv_rows, "lines", lambda block: split.append(block) or lines(block))
    Path("t.csv").write_text(table(range(1000)))
    tracker("import", "t.csv")
    assert split == ["step,loss,note\n"]


def test_packed_values_are_known_again_when_their_source_has_grown(tracker):
    def write(steps):
        rows = (f"{n},loss,{n / 8}\n{n},x,nan\n" for n in range(steps))
        Path("t.csv").write_text("step,key,value\n" + "".join(rows))

    for steps, said in ((500, "1,000 values"), (500, "Nothing new"), (800, "600 new values")):
        write(steps)
        assert said in tracker("import", "t.csv").stdout
    assert tracker.rows(LOSSES) == [(step, step / 8) for step in range(800)]
    assert tracker.rows("SELECT steps, final_loss FROM runs") == [(800, 799 / 8)]


def test_a_resume_and_a_damaged_record_among_many_events(tracker):
    def write(name, steps, time, scale):
        data = bytearray()
        for step in steps:
            event = tfevents.parse("Event", b"")
            event.wall_time, event.step = time + step, step
            event.summary.values.add(tag=b"loss", simple_value=step * scale)
            record = event.SerializeToString()
            for part in (struct.pack("<Q", len(record)), record):
                data += part + struct.pack("<I", tfevents._checksum(part))
        Path(name).write_bytes(data)

    write("events.out.tfevents.1", range(1, 1000), 1.7e9, 1)
    write("events.out.tfevents.2", range(600, 1200), 1.8e9, -1)
    damaged = bytearray(Path("events.out.tfevents.2").read_bytes())
    damaged[len(damaged) // 2] ^= 1  # in the header of step 900
    Path("events.out.tfevents.2").write_bytes(damaged)
    said = tracker("import", ".").stderr
    assert "replaces 400 earlier values" in said
    assert "left out 1 damaged" in said
    kept = [(n, n if n < 600 else -n) for n in range(1, 1200) if n != 900]
    assert tracker.rows(LOSSES) == kept
