"""A strategy that is compared with a plain run: its jobs, and what `tracker compare` must say."""

import socket
from dataclasses import dataclass, field

from tests.frameworks.case import JOBS
from tests.support.command_line import CommandLine
from tests.support.environments import environment
from tests.support.launcher import Launcher
from tracker.compare import Verdict, compare_runs
from tracker.logs.folder import DataFolder


@dataclass(frozen=True)
class Job:
    command: str  # a script in jobs/, or `-m` and a module; then its arguments
    ranks: int = 0  # that are forked; 0 is a plain process
    environment: str | None = None  # a recipe in tests/environments, or the tests' own
    preload: tuple[str, ...] = ()  # modules that are imported once, before ranks are forked
    # Starts the ranks under a real `tracker run` instead, as an environment with another Python
    # needs. `{port}` is a free one.
    launcher: str | None = None
    variables: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class PlantedFault:
    """What `--fault NAME` does to the candidate, and the first finding that it must give."""

    name: str
    cause: str  # as docs/compare.md lists them
    step: int
    parameter: str | None = None  # is the first that is named; None where all differ alike
    what: str = ""  # the mistake in a few words, for the table in docs/compare.md

    def is_named_by(self, comparison):
        if comparison.verdict is not Verdict.DIVERGED:
            return False
        first = comparison.findings[0]
        is_placed = (first.evidence["cause"], first.step) == (self.cause, self.step)
        return is_placed and self.parameter in (None, *first.parameters[:1])


@dataclass(frozen=True)
class ComparisonCase:
    """Without a fault, the candidate must match."""

    name: str  # its tests' id. `dev.py frameworks` chooses by the framework's name in it.
    framework: str  # as a reader knows it
    strategy: str  # likewise
    reference: Job
    candidate: Job
    faults: tuple[PlantedFault, ...]
    mapping: dict = field(default_factory=dict)  # `--map`
    heavy: bool = True


class Recorder:
    """Records each job once, however many cases share it. Close it when done."""

    def __init__(self, path):
        self._path = path
        self._runs = {}
        self._launchers = {}

    def compare(self, case, fault=None):
        candidate = self.record(case.candidate, *(["--fault", fault.name] if fault else []))
        return compare_runs(self.record(case.reference), candidate, mapping=case.mapping)

    def record(self, job, *arguments):
        if (job, arguments) not in self._runs:
            data = DataFolder(self._path / str(len(list(self._path.iterdir()))) / "data")
            data.path.parent.mkdir()
            script, *own = job.command.split()
            command = [script if script == "-m" else JOBS / script, *own, *arguments]
            start = self._launch if job.launcher else self._fork
            self._runs[job, arguments] = start(job, data, command)
        return self._runs[job, arguments]

    def _fork(self, job, data, command):
        if (key := (job.environment, job.preload)) not in self._launchers:
            self._launchers[key] = Launcher(environment(job.environment), job.preload)
        launcher = self._launchers[key]
        return launcher.record(data, *command, ranks=job.ranks, env=dict(job.variables)).folder

    def _launch(self, job, data, command):
        home, cli = environment(job.environment), CommandLine(data)
        with socket.create_server(("127.0.0.1", 0)) as free:
            program, *options = job.launcher.format(port=free.getsockname()[1]).split()
        variables = home.variables | {"PYTHONPATH": cli.env["PYTHONPATH"]} | dict(job.variables)
        command = [home.program(program), *options, *command]
        # A planted fault may end the job, and the verdict says so if a healthy one failed.
        cli("run", "--on-hang=kill", "--", *command, env=variables, code=None)
        (folder,) = data.runs()
        return folder

    def close(self):
        for launcher in self._launchers.values():
            launcher.close()
