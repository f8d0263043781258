"""What a command line and its environment show of the other nodes of a job."""

import os
import re
import socket
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tracker.runners.probe import variables

TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, or the shell of `salloc`
_PLATFORM_JOBS = ("TRAINING_JOB_NAME", "CLOUD_ML_JOB_ID")  # of SageMaker and of Vertex AI
_LOOPBACK = re.compile(r"(localhost|127\.[0-9.]+|\[::1\]|)(:.*)?")


@dataclass(frozen=True)
class Rendezvous:
    """Where the launchers of a job meet."""

    name: str
    nodes: int  # at most; 0 where the command line does not show it
    position: int | None = None  # where each node is told its own
    is_elastic: bool = False  # a node may leave or join while the others go on

    @classmethod
    def of(cls, command: Sequence[str], environ: Mapping[str, str]) -> Self | None:
        # In `sh -c '...'` the variables are still to be filled in.
        words = _words([string.Template(word).safe_substitute(environ) for word in command])
        start = next((i for i, w in enumerate(words) if os.path.basename(w) in TORCHRUN), None)
        if start is None:
            return cls._of_variables(environ)
        text = " ".join(words[start : len(words) - len(_script_words(words[start:]))])

        def option(name: str, default: str = "") -> str:
            given = re.findall(r" --([\w-]+)(?=[= ](\S+))", text)
            found = [value for word, value in given if _abbreviates(word, name)]
            return str(found[-1]) if found else environ.get(f"PET_{name.upper()}", default)

        sizes = option("nnodes", "1").split(":")
        address = option("rdzv_endpoint") or f"{option('master_addr')}:{option('master_port')}"
        name, position = f"{option('rdzv_id')} {_qualified(address, environ)}", option("node_rank")
        is_standalone = any(_abbreviates(w, "standalone") for w in re.findall(r" --(\S+)", text))
        if is_standalone or address.endswith(":0"):
            sizes = ["1"]
        elif sizes != ["1"] and re.search(r"[$`]", name):  # other jobs may have the same words
            return None
        return cls(
            name,
            _number(sizes[-1]),
            int(position) if position.isdecimal() and option("rdzv_backend") != "c10d" else None,
            len(set(sizes)) > 1 or option("max_restarts", "0") != "0",
        )

    @classmethod
    def _of_variables(cls, environ: Mapping[str, str]) -> Self | None:
        """As Kubernetes operators start each process, and people do by hand."""
        size, address = _number(environ.get("WORLD_SIZE", "")), environ.get("MASTER_ADDR")
        if size < 2 or not address or "RANK" not in environ or variables.RANK_TAKEN in environ:
            return None
        name = _qualified(f"{address}:{environ.get('MASTER_PORT')}", environ)
        return cls(name, size, _number(environ["RANK"]))


@dataclass(frozen=True)
class Slurm:
    job: str  # the same after a requeue, and another for each element of an array
    restarts: int
    nodes: int
    step: int | None  # None in the batch script
    tasks: int
    task: int

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self | None:
        def read(name: str) -> str:
            return environ.get(f"SLURM_{name}", "")

        if not read("JOB_ID"):
            return None
        step = _number(read("STEP_ID"))
        in_step = read("STEP_ID").isdecimal() and step < _FIRST_SPECIAL_STEP
        return cls(
            job=" ".join(map(read, ("CLUSTER_NAME", "JOB_ID", "JOB_USER", "SUBMIT_DIR"))),
            restarts=_number(read("RESTART_COUNT")),
            nodes=_number(read("JOB_NUM_NODES")),
            step=step if in_step else None,
            tasks=max(1, _number(read("STEP_NUM_TASKS"))) if in_step else 1,
            task=_number(read("PROCID")) if in_step else 0,
        )


@dataclass(frozen=True)
class Launcher:
    """How a supervisor and its command have been started."""

    slurm: Slurm | None
    rendezvous: Rendezvous | None  # one that several nodes share
    is_single_node: bool  # a torchrun for one node
    starts_tasks: bool  # its command may start tasks on other nodes
    script: tuple[str, ...]  # with its arguments; the whole command if it names none

    @classmethod
    def of(cls, command: Sequence[str], environ: Mapping[str, str], is_task: bool) -> Self:
        slurm, is_srun = Slurm.of(environ), os.path.basename(command[0]) == "srun"
        rendezvous = None if is_srun else Rendezvous.of(command, environ)
        nodes = rendezvous.nodes if rendezvous else 0
        # A batch script's command may call `srun` itself.
        has_nodes = slurm is not None and slurm.step is None and slurm.nodes > 1 and nodes != 1
        starts_tasks = not is_task and (is_srun or has_nodes)
        script = tuple(_script_words(command) or command)
        return cls(slurm, rendezvous if nodes > 1 else None, nodes == 1, starts_tasks, script)

    @property
    def is_one_of_tasks(self) -> bool:
        """Whether it is one of several tasks of a Slurm step that make one job."""
        return self.slurm is not None and self.slurm.tasks > 1 and not self.is_single_node

    @property
    def spans_nodes(self) -> bool:
        return self.starts_tasks or self.is_one_of_tasks or self.rendezvous is not None

    @property
    def position(self) -> int:
        if self.slurm and self.is_one_of_tasks:
            return self.slurm.task
        return self.rendezvous.position or 0 if self.rendezvous else 0

    @property
    def nodes(self) -> int:
        """Supervisors that are started with it; 0 where that is not known."""
        if self.slurm and self.is_one_of_tasks:
            return self.slurm.tasks
        return self.rendezvous.nodes if self.rendezvous else int(self.is_single_node)


def _script_words(command: Sequence[str]) -> list[str]:
    """The script or module and its arguments, without the launchers in front of it."""
    words = _words(command)
    for index, word in enumerate(words):
        is_module = index and words[index - 1] in ("-m", "--module") and word not in TORCHRUN
        if word.endswith((".py", ".sh")) or is_module:
            return words[index:]
    return []


def _abbreviates(word: str, option: str) -> bool:
    """torchrun takes any start of an option's name, and refuses one that could mean two."""
    return option.startswith(word.replace("-", "_"))


def _qualified(address: str, environ: Mapping[str, str]) -> str:
    """Loopback is another place on each of the hosts that share a storage, and a platform that
    gives each job a network of its own gives them all the same addresses."""
    host = [socket.gethostname()] if _LOOPBACK.fullmatch(address) else []
    return " ".join([*filter(None, map(environ.get, _PLATFORM_JOBS)), *host, address])


def _words(command: Sequence[str]) -> list[str]:
    return [word for argument in command for word in argument.split()]


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
