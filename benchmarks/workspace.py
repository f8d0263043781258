"""Where the benchmarks keep things, and how they start jobs, tracker and the peers."""

import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tracker.logs.folder import DataFolder
from tracker.store import Store

ROOT = Path(__file__).resolve().parents[1]
TRACKER = [sys.executable, "-m", "tracker"]
RECORDED = [*TRACKER, "run", "--"]

_PEERS = ROOT / "benchmarks" / "peers.txt"
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


def script(name: str, *arguments: object) -> list[str]:
    return [str(ROOT / "benchmarks" / "jobs" / f"{name}.py"), *map(str, arguments)]


def two_ranks(name: str, *arguments: object) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2"]
    return [*torchrun, *script(name, *arguments)]


def environment(data: DataFolder | None = None, **more: object) -> dict[str, str]:
    """Offline, one thread a process, and with none of the caller's settings of tracker."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRACKER_")}
    fixed = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ROOT}
    own = fixed | ({"TRACKER_DIR": data.path} if data else {}) | more
    return kept | _OFFLINE | {name: str(value) for name, value in own.items()}


def output(command: list[str], env: dict[str, str]) -> str:
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} exited {done.returncode}:\n{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Workspace:
    cache: Path  # for what is slow to make and is not itself measured
    scratch: Path  # deleted at the end

    def new_data(self) -> DataFolder:
        return DataFolder(Path(tempfile.mkdtemp(dir=self.scratch)))

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder of the cache, which `make` fills the first time."""
        folder, done = self.cache / name, self.cache / f"{name}.done"
        if not (done.exists() and folder.exists()):
            print(f"Making {folder}, once.", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            done.touch()
        return folder

    def stored(self, name: str, write: Callable[[DataFolder], None]) -> DataFolder:
        """A kept data folder. Its store is derived again whenever the schema has changed."""
        data = DataFolder(self.kept(name, lambda folder: write(DataFolder(folder))))
        revisions = sorted((ROOT / "migrations" / "versions").glob("*.py"))
        schema = zlib.crc32(b"".join(path.read_bytes() for path in revisions))
        self.kept(f"{name}-store-{schema:08x}", lambda _: Store(data).rebuild())
        Store(data).sync()
        return data

    def peer(self, program: str = "python") -> str:
        """A program in the peers' own environment."""
        return str(self.kept("peers", _install_peers) / "bin" / program)


def _install_peers(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", "-r", _PEERS], check=True)
