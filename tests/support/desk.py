"""One person's data folder."""

import json

from click.testing import CliRunner

from tracker.cli import cli
from tracker.logs.folder import DataFolder
from tracker.store import Store


class Desk:
    """A data folder, and the `tracker` command run on it in this process."""

    def __init__(self, path):
        self.data = DataFolder(path)
        self.store = Store(self.data)

    def __call__(self, *args, code=0):
        environment = {"TRACKER_DIR": str(self.data.path)}
        result = CliRunner().invoke(cli, map(str, args), env=environment, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def imports(self, *args):
        return json.loads(self("import", "--json", *args).stdout)

    def refusal(self, *args):
        """The one line that the command fails with."""
        [line] = self(*args, code=2).stderr.splitlines()
        return line

    def rows(self, query):
        self.store.sync()
        return [tuple(row.values()) for row in self.store.rows(query)]

    def metrics(self):
        """Values as text, in which NaN equals NaN and 0.0 is not -0.0."""
        rows = self.rows("SELECT name, key, step, value FROM metrics JOIN runs USING (run_id)")
        return sorted((*row[:3], repr(row[3])) for row in rows)

    def configs(self):
        rows = self.rows("SELECT name, config FROM runs")
        return {name: json.loads(config) for name, config in rows}

    def files(self):
        found = (self.data.path / "runs").rglob("*")
        return {path: path.read_bytes() for path in found if path.is_file()}
