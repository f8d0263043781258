import zlib

import pytest

from tracker.analysis.steps import Table
from tracker.logs.decoder import InvalidEvent, decode
from tracker.runners.probe.events import MeshAxis, ParameterRow, ParametersEvent
from tracker.runners.probe.log import encode


def table_of(rank, name="weight"):
    mesh = [MeshAxis(name="dp", ranks=0, placement="shard:0")]
    shard = {"shape": [2, 3], "mesh": mesh, "full_shape": [4, 3], "offset": [2 * rank, 0]}
    rows = [
        ParameterRow(model="Net", name="bias", shape=[3], dtype="float32"),
        ParameterRow(model="Net", name=name, dtype="float32", **shard),
        ParameterRow(model="Net", name="scale", shape=[], dtype="float32", offset=[]),
    ]
    return ParametersEvent(time=1.0, rows=rows, groups=[[0, 1]])


def read_back(event, old=b"", new=b""):
    body = encode(event).rstrip().replace(old, new).partition(b'",')[2]
    return decode(b'{"crc":"%08x",%b' % (zlib.crc32(body), body))


def test_shards_of_one_model_share_their_rows_and_keep_their_offsets():
    first, second = (Table.from_event(read_back(table_of(rank))) for rank in (0, 1))
    assert first.common is second.common
    assert [one.offset for one in first.parameters] == [None, (0, 0), ()]
    assert [one.offset for one in second.parameters] == [None, (2, 0), ()]
    assert second.parameters[1].mesh[0].ranks == (0, 1)
    assert not first.has_skeleton_of(second)


@pytest.mark.parametrize("name", ["weight", 'a,"offset":[7]', "\udc80"])
def test_an_event_is_read_and_written_again_as_it_was(name):
    event = read_back(written := table_of(1, name))
    assert event == written
    assert (event.rows[1].name, event.rows[1].offset) == (name, [2, 0])
    assert encode(event) == encode(written)


def test_offsets_that_another_writer_has_spaced_are_read_too():
    event = read_back(table_of(1), b'"offset":[2,0]', b'"offset": [2, 0]')
    assert [one.offset for one in Table.from_event(event).parameters] == [None, (2, 0), ()]


@pytest.mark.parametrize("offset", [b"[2,,0]", b'["x"]', b"7"])
def test_an_offset_that_is_none_makes_the_line_invalid(offset):
    with pytest.raises(InvalidEvent):
        read_back(table_of(1), b"[2,0]", offset)
