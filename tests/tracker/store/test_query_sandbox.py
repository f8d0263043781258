import select
import socket

import pytest

from tests.support.history import synced
from tests.support.writing import WrittenRun
from tracker.errors import UsageError
from tracker.store import query_sandbox


def test_it_reads_sealed_rows_and_can_neither_read_nor_write_anything_else(
    data, store, sealing, tmp_path
):
    WrittenRun(data).step(3).end()
    query = "PIVOT (SELECT rank, step, loss FROM steps) ON rank USING avg(loss) ORDER BY step"
    answer = synced(store).ask(query, sandboxed=True, limit=2)
    assert (answer.rows, answer.truncated) == ([(1, 1, 1), (2, 0.5, 0.5)], True)

    (tmp_path / "private.txt").write_text("not for the page")
    sealed = {path: path.read_bytes() for path in data.path.rglob("*.parquet")}
    copy = f"WITH a AS (COPY (SELECT 1) TO $${min(sealed)}$$ (USE_TMP_FILE false)) FROM a"
    for query, cause in [
        (f"FROM read_text('{tmp_path}/private.txt')", "Permission"),
        (f"FROM read_text('{data.path}/store/segments/../../../private.txt')", "Permission"),
        (copy, "read-only"),
        (copy.replace("COPY ", "COPY\u200b"), "read-only"),
        ("FROM `query`\u200b('SELECT 1')", "not allowed"),
        (f"FROM json_execute_serialized_sql(json_serialize_sql('{copy}'))", "not allowed"),
    ]:
        with pytest.raises(UsageError, match=cause):
            store.ask(query, sandboxed=True)
    assert {path: path.read_bytes() for path in data.path.rglob("*.parquet")} == sealed


def test_a_query_that_never_ends_is_stopped(history, monkeypatch):
    monkeypatch.setattr(query_sandbox, "SECONDS", 1)
    with pytest.raises(UsageError, match="stopped after 1 s"):
        history.ask("SELECT max(hash(range)) FROM range(1e15::BIGINT)", sandboxed=True)


def test_a_query_that_needs_too_much_memory_is_stopped(history, monkeypatch):
    monkeypatch.setattr(query_sandbox, "MEMORY_BYTES", 150 << 20)
    with pytest.raises(UsageError, match=r"150 MiB|Out of Memory"):
        history.ask("SELECT list(range) FROM range(1e8::BIGINT)", sandboxed=True)


def test_it_loads_no_extension_changes_no_setting_and_reaches_no_server(data, store, sealing):
    WrittenRun(data).step().end()
    sealed = min(synced(store).data.path.rglob("*.parquet"))
    before = {path: path.read_bytes() for path in data.path.rglob("*") if path.is_file()}
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for query, cause in [
            (f"FROM read_csv('{url}/a.csv')", "Permission|extension"),
            (f"FROM '{url}/a.parquet'", "Permission|extension"),
            (f"INSTALL httpfs FROM '{url}'", "read-only"),
            ("SELECT 1; SET enable_external_access = true", "read-only"),
            (f"FROM sqlite_scan('{sealed}', 'a')", "extension"),
            (f"FROM enable_profiling(save_location = '{sealed}')", "not allowed"),
            ("""FROM system.main."Enable_Logging" /**/ (storage = 'stdout')""", "not allowed"),
        ]:
            with pytest.raises(UsageError, match=cause):
                store.ask(query, sandboxed=True)
        assert select.select([server], [], [], 0)[0] == []
    assert {path: path.read_bytes() for path in data.path.rglob("*") if path.is_file()} == before
