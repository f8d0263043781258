import pytest

from tests.support.history import synced, write_history
from tracker.logs.folder import DataFolder
from tracker.store import Store, segments


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where a private store goes."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def store(data):
    return Store(data)


@pytest.fixture
def sealing(monkeypatch):
    """Every sync moves its rows to Parquet, as those of a large run do."""
    monkeypatch.setattr(segments, "TABLE_LIMIT", 0)


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """A store that tests only read."""
    data = DataFolder(tmp_path_factory.mktemp("history") / ".tracker")
    write_history(data)
    return synced(Store(data))
