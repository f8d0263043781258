import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tracker.logs import cache as caching
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import RunFolder
from tracker.logs.reader import DAMAGE, LogReader, all_events
from tracker.runners.probe.events import ProcessEvent, WarningEvent
from tracker.runners.probe.log import Log


@pytest.fixture
def cache(tmp_path):
    cache = DecodeCache()
    cache.run_ids.add(tmp_path.name)
    return cache


@pytest.fixture
def log(tmp_path):
    writer = Log(tmp_path, ProcessEvent(role="rank"))
    for number in range(100):
        writer.write(WarningEvent(message=str(number)))
    writer.close()
    return RunFolder(tmp_path).logs()[0]


def read_in_parts(log, reader):
    events = []
    while reader.offset < log.size:
        events += reader.read(log, 500)
    return events


def shared(ours, theirs):
    return len({*map(id, ours)} & {*map(id, theirs)})


def test_a_second_reader_gets_the_events_that_the_first_has_decoded(cache, log):
    first, second = read_in_parts(log, cache.reader()), list(all_events(log, cache.reader()))
    assert first == second == list(all_events(log))
    assert shared(first, second) == 101


def test_a_reader_that_begins_inside_a_chunk_falls_into_step(cache, log):
    first, ahead = read_in_parts(log, cache.reader()), LogReader()
    skipped = len(ahead.read(log, 700))
    second = list(all_events(log, cache.reader(ahead.offset)))
    assert second == first[skipped:]
    assert shared(first, second) > 80


def test_old_lines_leave_the_cache_and_are_read_again(cache, log, monkeypatch):
    monkeypatch.setattr(caching, "MAX_BYTES", log.size // 4)
    first, second = read_in_parts(log, cache.reader()), read_in_parts(log, cache.reader())
    assert first == second
    assert 10 < shared(first, second) <= 26


def test_each_reader_learns_of_damage(cache, log):
    log.path.write_bytes(log.path.read_bytes().replace(b'"50"', b'"xx"'))
    plain, marking = cache.reader(), cache.reader(marks=True)
    assert DAMAGE not in read_in_parts(log, plain)
    assert read_in_parts(log, marking).count(DAMAGE) == plain.damaged == marking.damaged == 1


def test_what_was_cut_off_a_log_is_not_read_from_the_cache(cache, log, tmp_path):
    list(all_events(log, cache.reader()))
    os.truncate(log.path, log.size // 2)
    [short] = RunFolder(tmp_path).logs()
    assert list(all_events(short, cache.reader())) == list(all_events(short))


def test_no_reader_waits_for_one_whose_disk_stalls(cache, log, tmp_path):
    stalled = log._replace(location=str(tmp_path / "fifo"))
    os.mkfifo(stalled.location)  # opening it waits for a writer
    with ThreadPoolExecutor() as pool:
        store = pool.submit(cache.reader().read, stalled)
        wait([store], timeout=0.5)
        try:
            events = pool.submit(read_in_parts, log, cache.reader()).result(timeout=20)
            assert not store.done()
        finally:
            os.close(os.open(stalled.location, os.O_WRONLY))
    assert events == list(all_events(log))


def test_readers_that_race_each_get_every_event_once(cache, log, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        assert read_in_parts(log, cache.reader()) == list(all_events(log))
        return caching._decode(*arguments)

    monkeypatch.setattr(caching, "_decode", overtaken)
    slow = cache.reader()
    assert slow.read(log, 700) + read_in_parts(log, slow) == list(all_events(log))
    assert read_in_parts(log, cache.reader()) == list(all_events(log))


def test_other_runs_are_not_cached(log):
    cache = DecodeCache()
    assert not shared(read_in_parts(log, cache.reader()), read_in_parts(log, cache.reader()))


def test_lines_are_let_go_after_their_last_reading_unless_that_came_first(cache, log):
    with cache.last_reading():
        first = cache.reader().read(log)
    with cache.last_reading():
        assert cache.reader().read(log)[0] is first[0]
    again = cache.reader().read(log)
    assert again == first and again[0] is not first[0]
