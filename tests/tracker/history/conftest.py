import json

import pytest

from tests.support.desk import Desk
from tests.support.writing import WrittenRun


class Member(Desk):
    """Of a team with a history."""

    def finish(self, name, run_id=None, **description):
        return WrittenRun(self.data, name, run_id=run_id or name, **description).step(2).end()

    def published(self, history):
        """Each run's name and tags."""
        runs = json.loads(self("runs", "--json", "--history", history).stdout)
        return {run["name"]: sorted(run["tags"]) for run in runs}

    def ask(self, history, query):
        return json.loads(self("sql", "--format=json", "--history", history, query).stdout)


@pytest.fixture
def history(tmp_path, monkeypatch):
    """Where TRACKER_HISTORY points. Nothing is there yet."""
    monkeypatch.setenv("TRACKER_HISTORY", str(tmp_path / "history"))
    return tmp_path / "history"


@pytest.fixture
def one(tmp_path):
    return Member(tmp_path / "one")


@pytest.fixture
def other(tmp_path):
    return Member(tmp_path / "other")
