import functools

import pytest
from hypothesis import HealthCheck, settings

from tests.support.command_line import CommandLine
from tests.support.scripts import Scripts
from tracker.logs.folder import DataFolder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def data(tmp_path, monkeypatch):
    """An empty data folder, which TRACKER_DIR names."""
    monkeypatch.setenv("TRACKER_DIR", str(tmp_path / "data"))
    return DataFolder.from_environment()


@pytest.fixture
def cli(data):
    return CommandLine(data)


@pytest.fixture
def scripts(data):
    return Scripts(data)


@pytest.fixture(scope="session")
def launcher():
    from tests.support.launcher import Launcher  # imports torch, which most tests do not need

    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture
def record(launcher, data):
    return functools.partial(launcher.record, data)
