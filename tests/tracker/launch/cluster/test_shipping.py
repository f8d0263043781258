import gzip
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracker.launch.cluster import segments, shipping
from tracker.launch.cluster.membership import Heartbeat, Stage, new_node_key, read_heartbeats
from tracker.launch.cluster.segments import BUNDLE, Chunk, pack, unpack
from tracker.launch.cluster.shipping import Shipper, fetch
from tracker.logs.folder import RunFolder
from tracker.storage import Folder

LOGS = ("rank-a.jsonl", "rank-b.jsonl", "supervisor-a.jsonl")


class Unsteady(Folder):
    """Each write is refused, done, or done and reported as failed, as `fates` says."""

    fates = ()

    def put(self, name, content):
        fate, *self.fates = self.fates or ["done"]
        if fate != "refused":
            super().put(name, content)
        if fate != "done":
            raise ConnectionError(fate)


class Route:
    def __init__(self, home):
        self.spool, self.target = RunFolder(home / "spool/run"), RunFolder(home / "data/run")
        self.spool.path.mkdir(parents=True)
        self.storage = Unsteady(str(home / "storage"))
        self.shipper = Shipper(self.storage, self.spool, Heartbeat(new_node_key(0, may_lead=True)))

    def write(self, name, content):
        with (self.spool.path / name).open("ab") as file:
            file.write(content)

    def fetch(self):
        fetch(self.storage, self.target, read_heartbeats(self.storage, "run").values())


def contents(folder):
    return {log.name: log.path.read_bytes() for log in folder.logs()}


ROUNDS = st.tuples(
    st.lists(st.tuples(st.sampled_from(LOGS), st.binary(min_size=1, max_size=40)), max_size=3),
    st.lists(st.sampled_from(["done", "refused", "unconfirmed"]), max_size=3),
)


@settings(max_examples=40)
@given(st.lists(ROUNDS, max_size=8))
def test_whatever_fails_on_the_way_the_logs_arrive_in_order_and_once(rounds):
    with tempfile.TemporaryDirectory() as home, mock.patch.object(segments, "MAX_BYTES", 32):
        route = Route(Path(home))
        for writes, route.storage.fates in rounds:
            for name, content in writes:
                route.write(name, content)
            try:
                route.shipper.ship()
            except ConnectionError:
                continue
            finally:
                route.fetch()
                written = contents(route.spool)
                assert all(written[n].startswith(c) for n, c in contents(route.target).items())
            assert contents(route.target) == written
        route.storage.fates = ()
        route.shipper.ship(stage=Stage.GONE)
        route.fetch()
        assert contents(route.target) == contents(route.spool)


def test_a_long_run_leaves_few_files_and_a_deleted_log_is_fetched_again(tmp_path):
    route = Route(tmp_path)
    for number in range(2 * BUNDLE + 1):
        route.write(LOGS[0], b"%d\n" % number)
        route.shipper.ship()
        if number == 3:
            route.fetch()
            (route.target.path / LOGS[0]).unlink()
    route.shipper.ship(stage=Stage.GONE)
    route.fetch()
    assert contents(route.target) == contents(route.spool)
    stored = sorted(path.name for path in tmp_path.glob("storage/runs/run/parcels/*/*"))
    assert stored == ["0-63.gz", "128.gz", "64-127.gz"]


def test_a_segment_that_shows_later_than_its_heartbeat_is_waited_for(tmp_path):
    route = Route(tmp_path)
    for line in (b"one\n", b"two\n", b"three\n"):
        route.write(LOGS[0], line)
        route.shipper.ship()
    [second] = tmp_path.glob("storage/runs/run/parcels/*/1.gz")
    whole = second.read_bytes()
    for spoil in (second.unlink, lambda: second.write_bytes(whole[:-5])):
        spoil()
        with pytest.raises(OSError):
            route.fetch()
        assert contents(route.target) == {"rank-a": b"one\n"}
    second.write_bytes(whole)
    route.fetch()
    assert contents(route.target) == contents(route.spool)


@pytest.mark.parametrize(
    "segment",
    [
        *(pack([Chunk(name, 0, b"x")]) for name in ("../a.jsonl", "/a.jsonl", "probe.py")),
        pack([Chunk(LOGS[0], -1, b"x")]),
        gzip.compress(b"[]\n"),
        b"",
    ],
    ids=["parent", "absolute", "no log", "offset", "label", "empty"],
)
def test_a_segment_can_write_nothing_but_the_logs_and_images_of_its_run(segment):
    with pytest.raises(OSError, match="damaged"):
        unpack(segment)


def test_large_media_is_shipped_in_parts_between_heartbeats(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "_MEDIA_A_ROUND", 100)
    route, media = Route(tmp_path), {"a.bin": bytes(range(250)), "b.wav": b"RIFF", "c.bin": b""}
    (route.spool.path / "media").mkdir()
    for name, content in (media | {"d.py": b"code", ".draft": b"half"}).items():
        route.write(f"media/{name}", content)
    route.write(LOGS[0], b"all of it")

    def arrived(**news):
        route.shipper.ship(**news)
        route.fetch()
        return {path.name: path.read_bytes() for path in route.target.path.glob("media/*")}

    assert sum(map(len, arrived().values())) == 100
    assert contents(route.target) == contents(route.spool)
    assert arrived(stage=Stage.ENDED) == media


def test_a_copy_of_a_saved_file_goes_once_its_successor_has_arrived(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "_MEDIA_A_ROUND", 100)
    route = Route(tmp_path)
    (media := route.spool.path / "media").mkdir()

    def arrived():
        route.shipper.ship()
        route.fetch()
        return {path.name: path.stat().st_size for path in route.target.path.glob("media/*")}

    for name in ("a-1.bin", "b-1.bin"):
        route.write(f"media/{name}", b"x")
    assert arrived() == {"a-1.bin": 1, "b-1.bin": 1}
    for name in ("a-1.bin", "b-1.bin"):
        (media / name).unlink()
    route.write("media/a-2.bin", bytes(150))
    assert arrived() == {"a-1.bin": 1, "a-2.bin": 100, "b-1.bin": 1}
    assert arrived() == arrived() == {"a-2.bin": 150, "b-1.bin": 1}
