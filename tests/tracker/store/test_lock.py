import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.history import synced
from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tracker.errors import TrackerError
from tracker.store import lock
from tracker.store.files import StoreFiles

SUSPENDED = """
import os, pathlib, signal, sys
from tracker.store import lock
with lock.locked(pathlib.Path(sys.argv[1]), wait=True):
    os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_holder_at_work_shows_it_and_is_waited_for(data, store, cache, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_S", 600)
    run, files = WrittenRun(data).step(), StoreFiles.serving(data)
    with ThreadPoolExecutor() as pool:
        with lock.locked(files.lock, wait=True):
            store.sync(wait=False)
            waiting = pool.submit(store.sync)
            for _ in range(2):
                before = lock.heartbeat(files.lock)
                eventually(lambda before=before: lock.heartbeat(files.lock) != before)
            assert not waiting.done() and not files.state.exists()
        waiting.result()
    assert [row.id for row in store.runs()] == [run.id]
    assert not cache.exists()


def test_a_suspended_holder_stalls_no_reader(data, store, cli, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_S", 0.1)
    run, files = WrittenRun(data).step(), StoreFiles.serving(data)
    synced(store)
    with subprocess.Popen([sys.executable, "-c", SUSPENDED, files.lock], env=cli.env) as holder:
        try:
            assert os.WIFSTOPPED(os.waitpid(holder.pid, os.WUNTRACED)[1])
            version = files.version()
            run.step()
            assert synced(store).run(run.id).steps == 2
            assert files.version() == version
            with pytest.raises(TrackerError, match="suspended"):
                store.rebuild()
        finally:
            holder.send_signal(signal.SIGKILL)
    store.rebuild()
    run.step()
    version = files.version()
    assert synced(store).run(run.id).steps == 3
    assert files.version() != version
