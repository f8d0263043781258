import gzip
import os
import random
import subprocess
import sys
import time

import pytest

from tracker.logs import compression
from tracker.logs.chunks import CHUNK
from tracker.logs.compression import compress_logs
from tracker.logs.reader import LogReader, all_events
from tracker.runners.probe.events import ExitEvent, ProcessEvent, StepEvent
from tracker.runners.probe.log import Log

EVENTS = 3000


def write_log(folder, events=EVENTS, **identity):
    log = Log(folder.path, ProcessEvent(role="rank", **identity))
    noise = random.Random(0)
    for step in range(events):
        log.write(StepEvent(step=step, digests=noise.randbytes(150).hex()))
    return log


def finished_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


@pytest.fixture
def folder(data):
    folder = data.new_run()
    write_log(folder).close()
    return folder


def test_a_compressed_log_keeps_its_name_size_time_and_events(folder):
    (before,) = folder.logs()
    original, events = before.path.read_bytes(), list(all_events(before))
    compress_logs(folder)
    (after,) = folder.logs()
    assert list(folder.path.iterdir()) == [after.path]
    assert (after.name, after.size, after.modified) == (before.name, before.size, before.modified)
    assert after.path.stat().st_size < 0.7 * before.size
    assert list(all_events(after)) == events
    assert gzip.decompress(after.path.read_bytes()) == original


def test_any_range_of_bytes_reads_as_before(folder):
    original = folder.logs()[0].path.read_bytes()
    compress_logs(folder)
    with folder.logs()[0].open() as file:
        for offset in (2 * CHUNK + 5, 0, CHUNK - 1, CHUNK, len(original) - 3, len(original)):
            file.seek(offset)
            assert file.read(CHUNK + 9) == original[offset : offset + CHUNK + 9]


def test_a_reader_goes_on_with_a_listing_from_before_the_compression(folder):
    (log,) = folder.logs()
    expected, reader = list(all_events(log)), LogReader()
    events = reader.read(log, limit=CHUNK + 100)
    compress_logs(folder)
    assert not log.path.exists()
    assert events + reader.read(log, limit=log.size) == expected
    assert (reader.offset, reader.damaged) == (log.size, 0)


@pytest.mark.parametrize(
    ("identity", "compressed"),
    [
        (lambda: {"pid": finished_pid()}, True),
        (lambda: {"pid": os.getppid()}, False),
        (lambda: {"pid": finished_pid(), "host": "another-host"}, False),
    ],
    ids=["gone", "alive", "elsewhere"],
)
def test_only_a_log_whose_writer_is_known_to_be_gone_is_compressed(data, identity, compressed):
    folder = data.new_run()
    write_log(folder, **identity()).close()
    compress_logs(folder)
    assert folder.logs()[0].is_compressed == compressed


def test_a_log_that_this_process_still_writes_is_left(data):
    folder = data.new_run()
    log = write_log(folder)
    compress_logs(folder)
    log.write(ExitEvent(code=0))
    log.close()
    assert list(all_events(folder.logs()[0]))[-1].TYPE == "exit"


def test_a_small_log_stays_plain(data):
    folder = data.new_run()
    write_log(folder, events=10).close()
    compress_logs(folder)
    assert not folder.logs()[0].is_compressed


@pytest.mark.parametrize("moment", ["os.fsync", "pathlib.Path.replace", "pathlib.Path.unlink"])
def test_a_compression_that_is_killed_loses_nothing_and_can_be_finished(data, moment):
    folder = data.new_run()
    write_log(folder, pid=finished_pid()).close()
    expected = list(all_events(folder.logs()[0]))
    script = (
        "import os, pathlib, sys\n"
        "from tracker.logs.compression import RunFolder, compress_now\n"
        f"{moment} = lambda *_, **__: os._exit(9)\n"
        "compress_now(RunFolder(pathlib.Path(sys.argv[1])))"
    )
    assert subprocess.run([sys.executable, "-c", script, folder.path]).returncode == 9
    assert [list(all_events(log)) for log in folder.logs()] == [expected]
    compress_logs(folder)
    assert [list(all_events(log)) for log in folder.logs()] == [expected]
    assert [path.suffix for path in folder.path.iterdir()] == [".gz"]


def test_much_work_is_finished_by_another_process(data, monkeypatch):
    folder = data.new_run()
    write_log(folder, pid=finished_pid()).close()
    monkeypatch.setattr(compression, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(compression, "compress_now", None)
    compress_logs(folder)
    deadline = time.monotonic() + 600
    while not folder.logs()[0].is_compressed:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert len(list(all_events(folder.logs()[0]))) == EVENTS + 1


@pytest.mark.parametrize("damage", ["flip", "index", "cut"])
def test_damage_costs_only_the_chunks_that_it_touches_and_is_counted(folder, damage):
    expected = list(all_events(folder.logs()[0]))
    compress_logs(folder)
    (log,) = folder.logs()
    content = bytearray(log.path.read_bytes())
    if damage == "cut":
        del content[-5000:]
    else:
        content[12 if damage == "index" else len(content) // 2] ^= 0x5F
    log.path.write_bytes(content)
    reader = LogReader()
    events = reader.read(log, limit=log.size)
    assert reader.damaged and reader.offset == log.size
    assert len(events) >= len(expected) * (1 - CHUNK / log.size) - 3
    by_step = {event.step: event for event in expected[1:]}
    assert all(event == by_step[event.step] for event in events[1:])
