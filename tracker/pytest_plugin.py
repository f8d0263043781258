"""The fixture `assert_fingerprint`, which pytest loads wherever tracker is installed."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tracker.compare import Comparison

UPDATE = "--tracker-update"
_RUN_ID = "candidate"
_WRITTEN = pytest.StashKey[set[Path]]()

AnyPath = str | os.PathLike[str]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tracker").addoption(
        UPDATE,
        action="store_true",
        help="Write each fingerprint anew, from the first command that is held to it.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_WRITTEN] = set()
    if config.getoption(UPDATE) and config.getoption("numprocesses", None):
        raise pytest.UsageError(f"{UPDATE} needs the tests to run in order: add -n 0.")


class FingerprintCheck:
    def __init__(self, request: pytest.FixtureRequest, folders: pytest.TempPathFactory) -> None:
        self._request, self._folders = request, folders

    def __call__(
        self,
        command: str | Sequence[AnyPath | int | float],
        fingerprint: AnyPath,
        *,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        mapping: Mapping[str, str] | None = None,
        tolerance: float | None = None,
    ) -> "Comparison":
        """Run a command under `tracker run`, and fail unless it matches the fingerprint.

        A relative `fingerprint` is beside the test's file. `env` adds to the environment.
        """
        __tracebackhide__ = True
        # Here, since every pytest process loads this module.
        from tracker.compare.fingerprint.file import fingerprint_of
        from tracker.logs.folder import DataFolder
        from tracker.testing import assert_equivalent

        config, path = self._request.config, (self._request.path.parent / fingerprint).resolve()
        is_renewed = config.getoption(UPDATE) and path not in config.stash[_WRITTEN]
        if not (is_renewed or path.is_file()):
            pytest.fail(f"There is no {path}. Run pytest with {UPDATE} to write it.", pytrace=False)
        data = DataFolder(self._folders.mktemp("tracker"))
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        options = ["--id", _RUN_ID, "--name", self._request.node.name, "--on-hang", "kill"]
        job = subprocess.run(
            [sys.executable, "-P", "-m", "tracker", "run", *options, "--", *words],
            cwd=cwd,
            env={**os.environ, **(env or {}), "TRACKER_DIR": str(data.path)},
            check=False,
        )
        print(f"The run is kept in TRACKER_DIR={data.path}")
        if job.returncode:
            pytest.fail(f"`{shlex.join(words)}` exited with {job.returncode}.", pytrace=False)
        run = data.run(_RUN_ID)
        if is_renewed:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(fingerprint_of(run))
            config.stash[_WRITTEN].add(path)
        return assert_equivalent(path, run, mapping=mapping, tolerance=tolerance)


@pytest.fixture
def assert_fingerprint(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> FingerprintCheck:
    """`assert_fingerprint(command, file)` runs a training command, and holds it to that file."""
    return FingerprintCheck(request, tmp_path_factory)
