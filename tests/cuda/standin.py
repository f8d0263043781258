"""Runs jobs on a CUDA build of torch with `standin.cpp` in place of CUDA and NCCL."""

import hashlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.command_line import torchrun
from tests.support.environments import HOME, environment
from tests.support.scripts import Logged
from tracker.analysis.assessment import Assessment
from tracker.monitor import Monitor
from tracker.runners.probe.events import InstrumentFailedEvent

SOURCE = Path(__file__).with_name("standin.cpp")
JOBS = Path(__file__).with_name("jobs")
HEADERS = ("nvidia/cu1[3-9]/include", "nvidia/cuda_runtime/include", "nvidia/nccl/include")
COMPILER_HEADERS = "triton/backends/nvidia/include"  # has crt/, which the runtime's wheel lacks
FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1")
# Its kernels compute nothing, so findings that rest on values mean nothing.
JUDGED = ("hang", "collective_mismatch", "crash", "straggler")


def build(built):
    """The library, against the CUDA and NCCL headers that came with an environment's torch."""
    (packages,) = built.prefix.glob("lib/python*/site-packages")
    includes = [f"-isystem{path}" for pattern in HEADERS for path in packages.glob(pattern)]
    folder = built.prefix / "standin" / hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"draft-{os.getpid()}"
        flags = [*FLAGS, *includes, f"-idirafter{packages / COMPILER_HEADERS}"]
        subprocess.run(["g++", *flags, SOURCE, "-o", draft, "-ldl"], check=True)
        draft.with_suffix(".link").symlink_to(library.name)
        draft.with_suffix(".link").replace(folder / "libcuda.so")  # older Triton links to this
        draft.replace(library)
    return library


@dataclass
class Outcome:
    run: Assessment
    logs: Logged
    output: str

    @property
    def alarms(self):
        return [one for one in self.run.findings if one.is_alarm and one.kind in JUDGED]

    @property
    def last_steps(self):
        return [member.steps for member in self.run.members if member.rank is not None]

    def only(self, kind):
        (found,) = (one for one in self.alarms if one.kind == kind)
        return found


class StandIn:
    def __init__(self, name, cli, data):
        built = environment(name)
        library = build(built)
        self.python, self._cli, self._data = built.python, cli, data
        self._counts = cli.cwd / "counts"
        self.variables = {
            "LD_PRELOAD": str(library),
            "TRITON_LIBCUDA_PATH": str(library.parent),
            "STANDIN_COUNTS": str(self._counts),
            "TMPDIR": str(cli.cwd),  # where the ranks leave each other's messages
            "XDG_CACHE_HOME": str(HOME.absolute() / "cache"),
            "TRITON_CACHE_DIR": str(HOME.absolute() / "cache" / "triton"),
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",  # or torch lingers 60 s after a timeout
        }

    def command(self, job, ranks):
        script, *arguments = job.split()
        launcher = torchrun(ranks)[1:] if ranks > 1 else []
        return [self.python, *launcher, str(JOBS / script), *arguments]

    def plain(self, job, ranks=1, **variables):
        return self.execute(self.command(job, ranks), **variables)

    def execute(self, command, **variables):
        env = self._cli.env | self.variables | variables
        done = subprocess.run(command, cwd=self._cli.cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def tracked(self, job, ranks=1, *options, code=0, **variables):
        before, command = set(self._data.runs()), self.command(job, ranks)
        env = self.variables | variables
        done = self._cli("run", *options, "--", *command, env=env, code=code)
        (folder,) = set(self._data.runs()) - before
        outcome = Outcome(Monitor(folder).poll(), Logged(folder), done.stdout + done.stderr)
        assert outcome.logs.events(InstrumentFailedEvent) == []
        return outcome

    def hung(self, job, ranks=2, timeout=None, **variables):
        """Without a timeout only a deadlock can be found before the default limit of a minute."""
        options = [] if timeout is None else [f"--hang-timeout={timeout}"]
        return self.tracked(job, ranks, "--on-hang=kill", *options, code=124, **variables)

    def take_counts(self):
        """Of calls to CUDA, as the most in any step that the job marked."""
        steps = [json.loads(line) for line in self._counts.read_text().splitlines()]
        self._counts.unlink()
        return {name: max(step[name] for step in steps) for name in steps[0]}


def site(job, text):
    """The end of the `file:line` of the one line of a job that holds this text."""
    lines = (JOBS / job).read_text().split("\n")
    (number,) = (n for n, line in enumerate(lines, 1) if text in line)
    return f"{job}:{number}"
