"""File systems that a test mounts in its own folder, in a namespace that nothing else can see."""

import contextlib
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.supervised import eventually


class Mounts:
    def __init__(self):
        command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", "echo; read _"]
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("needs unshare and nsenter")
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._servers = []
        if not self._holder.stdout.readline():
            self.close()
            pytest.skip("needs user namespaces")

    def inside(self, *command, cwd="/"):
        enter = ["nsenter", f"--target={self._holder.pid}", "--user", "--mount"]
        enter += ["--preserve-credentials", "env", f"--chdir={cwd}"]
        return [*enter, *map(str, command)]

    def seen(self, path):
        """A path of the namespace, as the test reaches it."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def small_disk(self, path, size):
        path.mkdir()
        mount = self.inside("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)
        if subprocess.run(mount).returncode:
            pytest.skip("needs to mount a tmpfs")

    def network_folder(self, path, behind):
        """FUSE, which shows `behind` at `path`. Returns its server."""
        if not shutil.which("bindfs"):
            pytest.skip("needs bindfs")
        path.mkdir()
        behind.mkdir()
        (behind / "mounted").touch()
        server = subprocess.Popen(self.inside("bindfs", "-f", "--no-allow-other", behind, path))
        self._servers.append(server)
        is_mounted = self.inside("test", "-e", path / "mounted")
        eventually(lambda: server.poll() is not None or not subprocess.run(is_mounted).returncode)
        if server.poll() is not None:
            pytest.skip("needs to mount FUSE")
        return server

    def close(self):
        for process in (*self._servers, self._holder):
            process.kill()
            process.communicate()


@contextlib.contextmanager
def stalled(server):
    server.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send_signal(signal.SIGCONT)
