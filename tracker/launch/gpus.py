"""Learns from the logs of this host's ranks which GPUs each one trains on."""

import socket

from tracker.logs.folder import RunFolder
from tracker.logs.reader import LogReader, header
from tracker.runners.probe.log import host_in_name


class RankGpus:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._readers: dict[str, LogReader] = {}
        self._told: set[str] = set()
        self._gpus: dict[int, list[str]] = {}

    def read(self) -> dict[int, list[str]]:
        """UUIDs by pid. A log is read only as far as its first table of parameters."""
        here = f"rank-{host_in_name(socket.gethostname())}-"
        for log in self._folder.logs():
            if log.name in self._told or not log.name.startswith(here):
                continue
            events = self._readers.setdefault(log.name, LogReader()).read(log)
            if table := next((event for event in events if event["type"] == "parameters"), None):
                self._told.add(log.name)
                self._gpus[header(log).get("pid", 0)] = table.get("gpus", [])
        return self._gpus
