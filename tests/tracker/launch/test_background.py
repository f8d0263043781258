from itertools import pairwise

from tracker.launch.background import BACKLOG_BYTES, SyncSchedule


def pauses(bytes_a_second):
    schedule = SyncSchedule(0)
    turns = [now for now in range(1, 3600, 5) if schedule.take_turn(now, now * bytes_a_second)]
    return [later - earlier for earlier, later in pairwise(turns)]


def test_a_quiet_run_is_imported_often_at_first_and_then_once_a_minute():
    quiet = pauses(1000)
    assert quiet == sorted(quiet)
    assert (quiet[0], quiet[-1]) == (5, 60)


def test_a_busy_run_leaves_no_large_backlog():
    assert max(pauses(BACKLOG_BYTES // 9)) == 10
