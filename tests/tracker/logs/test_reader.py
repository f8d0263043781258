import json
import math
import os
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.logs.folder import RunFolder
from tracker.logs.reader import LogReader, NewerFormat, all_events
from tracker.runners.probe.events import FORMAT, MetricsEvent, ProcessEvent, StepEvent, UpdateEvent
from tracker.runners.probe.log import Log, encode, line_of

VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
    | st.sampled_from(["}\n", '{"crc":"00000000",', "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "crc"]), inner)
    ),
    max_leaves=4,
)
EVENTS = st.lists(VALUES, min_size=1, max_size=8).map(
    lambda values: [
        UpdateEvent(time=n + 1.0, config={"key": value}) for n, value in enumerate(values)
    ]
)


def read(content, cuts=(), limit=1 << 20):
    """Read a log to its end each time that it has grown to one of `cuts`."""
    reader, events = LogReader(), []
    with tempfile.TemporaryDirectory() as folder:
        for size in sorted([*cuts, len(content)]):
            Path(folder, "rank.jsonl").write_bytes(content[:size])
            (log,) = RunFolder(Path(folder)).logs()
            before = None
            while reader.offset != before:
                before = reader.offset
                events += reader.read(log, limit)
    return events, reader


def written(events):
    """The log's bytes, and where each event starts and ends."""
    lines = list(map(encode, events))
    return b"".join(lines), list(pairwise(accumulate(map(len, lines), initial=0)))


def splits(size):
    return st.tuples(st.lists(st.integers(0, size), max_size=5), st.integers(1, size + 1))


@given(EVENTS, st.data())
def test_any_split_of_writes_and_reads_gives_every_event_once(events, data):
    content, _ = written(events)
    found, reader = read(content, *data.draw(splits(len(content))))
    assert found == events
    assert (reader.offset, reader.damaged) == (len(content), 0)


@given(EVENTS, st.data())
def test_a_torn_log_gives_exactly_its_whole_events(events, data):
    content, spans = written(events)
    size = data.draw(st.integers(0, len(content)))
    found, reader = read(content[:size], *data.draw(splits(size)))
    assert found == [event for event, (_, end) in zip(events, spans, strict=True) if end <= size]
    assert reader.damaged == 0


@pytest.mark.parametrize("damage", ["bit", "zeros", "noise"])
@given(events=EVENTS, data=st.data())
def test_damage_costs_only_the_events_that_it_touches_and_invents_none(damage, events, data):
    content, spans = written(events)
    start = data.draw(st.integers(0, len(content) - 1))
    length = data.draw(st.integers(1, len(content) - start))
    if damage == "bit":
        patch = bytes([content[start] ^ 1 << data.draw(st.integers(0, 7))])
    else:
        patch = bytes(length) if damage == "zeros" else data.draw(st.randoms()).randbytes(length)
    end = start + len(patch)
    last = UpdateEvent(time=len(events) + 1.0)
    damaged = content[:start] + patch + content[end:] + encode(last)

    found, reader = read(damaged, *data.draw(splits(len(damaged))))
    untouched = [e for e, (a, b) in zip(events, spans, strict=True) if b <= start or a >= end]
    assert found == [event for event in [*events, last] if event in found]
    assert all(event in found for event in [*untouched, last])
    assert reader.damaged or found == [*events, last]
    assert found == read(damaged)[0]


def test_a_damaged_newline_costs_neither_of_its_neighbours():
    events = [UpdateEvent(time=n + 1.0, config={"a": n}) for n in range(3)]
    found, reader = read(written(events)[0].replace(b"\n", b"\0", 1))
    assert (found, reader.damaged) == (events, 1)


def test_numbers_that_are_not_finite_are_kept_in_valid_json(data):
    log = Log(data.new_run().path, ProcessEvent(role="rank"))
    log.write(MetricsEvent(values={"a": math.nan, "b": math.inf, "c": -math.inf, "d": 3}))
    log.close()
    line = Path(log.path).read_text().splitlines()[-1]
    values = json.loads(line, parse_constant=pytest.fail)["values"]
    assert values == {"a": "NaN", "b": "Infinity", "c": "-Infinity", "d": 3}
    _, event = all_events(data.runs()[0].logs()[0])
    assert str(event.values) == "{'a': nan, 'b': inf, 'c': -inf, 'd': 3}"


def test_a_full_disk_warns_once_and_leaves_a_counted_gap(data, monkeypatch, capfd):
    folder, write = data.new_run(), os.write
    log = Log(folder.path, ProcessEvent(role="rank"))
    with monkeypatch.context() as full:
        full.setattr(os, "write", lambda to, line: write(to, line if to == 2 else line[:20]))
        log.write(StepEvent(step=1))
        log.write(StepEvent(step=2))
    log.write(StepEvent(step=3))
    log.close()
    _, gap, step = all_events(folder.logs()[0])
    assert (gap.TYPE, gap.events, step.step) == ("gap", 2, 3)
    assert capfd.readouterr().err.count("cannot write") == 1


def test_a_log_of_a_newer_format_is_refused():
    with pytest.raises(NewerFormat, match="Upgrade tracker"):
        read(line_of({"type": "process", "time": 0, "format": FORMAT + 1}))


def test_types_and_fields_of_a_later_version_are_no_damage():
    lines = [
        line_of({"type": "from_the_future", "time": 1, "answer": 42}),
        line_of({"type": "step", "time": 2, "step": 7, "answer": 42}),
    ]
    (unknown, step), reader = read(b"".join(lines))
    assert (unknown.type, step, reader.damaged) == ("from_the_future", StepEvent(time=2, step=7), 0)


@pytest.mark.parametrize("fields", [{}, {"step": "one"}, {"step": 1, "loss": [0.5]}])
def test_a_whole_line_that_breaks_its_declaration_counts_as_damaged(fields):
    good = StepEvent(time=2.0, step=2)
    found, reader = read(line_of({"type": "step", "time": 1, **fields}) + encode(good))
    assert (found, reader.damaged) == ([good], 1)
