"""Ranks that call `init` with no supervisor. Supervisors are in launch/cluster/test_assignment."""

import os
from concurrent.futures import ThreadPoolExecutor

from tracker.api.launch import join_launch


def join(data, slot, member, rendezvous="head:1"):
    return join_launch(data, rendezvous, slot, member, max_age=60)


def test_members_share_a_run_until_a_slot_is_taken_again(tmp_path):
    first = join(tmp_path, "node0", "agent a")
    assert join(tmp_path, "node0", "agent a") == join(tmp_path, "node1", "agent b") == first
    assert join(tmp_path, "node1", "agent c") == join(tmp_path, "node0", "agent d") != first


def test_a_free_slot_of_an_old_launch_is_not_taken(tmp_path):
    first = join(tmp_path, "node0", "agent a")
    for turn in tmp_path.glob("launches/*/0.*"):
        os.utime(turn, (1, 1))
    assert join(tmp_path, "node1", "agent c") == join(tmp_path, "node0", "agent b") != first


def test_ranks_that_start_at_once_agree_and_rivals_for_a_slot_do_not(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        peers = set(pool.map(lambda n: join(tmp_path, str(n), str(n)), range(16)))
        rivals = set(pool.map(lambda n: join(tmp_path, "0", str(n), "other:1"), range(16)))
    assert (len(peers), len(rivals)) == (1, 16)


def test_another_data_folder_gives_other_ids(tmp_path):
    assert join(tmp_path / "a", "0", "x") != join(tmp_path / "b", "0", "x")
