import functools
from pathlib import Path

import pytest

from tests.support.scripts import Logged
from tracker.logs.folder import DataFolder
from tracker.runners.probe.events import InstrumentFailedEvent

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(scope="session")
def shared_data(tmp_path_factory):
    return DataFolder(tmp_path_factory.mktemp("compare") / "data")


@pytest.fixture(scope="session")
def recorded(launcher, shared_data):
    """Records a script once, however many tests ask for that run."""

    @functools.cache
    def record(script, arguments="", ranks=0, **env):
        command = [SCRIPTS / f"{script}.py", *arguments.split()]
        until = (lambda run: False) if "crashes" in arguments else None
        run = launcher.record(shared_data, *command, ranks=ranks, env=env, until=until)
        assert not Logged(run.folder).events(InstrumentFailedEvent)
        return run.folder

    return record
