import pytest

from tests.support.desk import Desk


@pytest.fixture
def tracker(tmp_path, monkeypatch):
    """Also makes an empty folder the current one."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return Desk(tmp_path / "data")


@pytest.fixture
def colleague(tmp_path):
    return Desk(tmp_path / "colleague")
