"""Who may open the dashboard: the account that started it, or whoever knows its password."""

import contextlib
import ipaddress
import os
import sys
from collections.abc import Sequence
from typing import Any

import psutil

from tracker.errors import UsageError

PASSWORD = "TRACKER_DASHBOARD_PASSWORD"  # not an option, which `ps` would show to everyone
_SHORTEST = 12
_ESTABLISHED = "01"  # a socket that its process has closed is listed as root's

Endpoint = tuple[str, int]


def password() -> bytes | None:
    text = os.environ.get(PASSWORD)
    if text and len(text) < _SHORTEST:
        raise UsageError(f"{PASSWORD} needs at least {_SHORTEST} characters.")
    return os.fsencode(text) if text else None


def is_loopback(address: str | None) -> bool:
    try:
        return address == "localhost" or ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def is_own_connection(client: Endpoint, server: Endpoint) -> bool:
    """Whether the far end of a TCP connection is a socket of this account, on this machine.

    That holds for `ssh -L` too: sshd connects as the user who logged in.
    """
    if sys.platform != "linux":
        return _is_held_by_own_process(client, server)
    # The kernel's table may skip a row while others come and go, so it is read twice if need be.
    account = _account(client, server)
    return (_account(client, server) if account is None else account) == os.geteuid()


def _account(client: Endpoint, server: Endpoint) -> int | None:
    """psutil cannot tell this on Linux, where sshd hides its sockets even from their user."""
    port = f":{client[1]:04X} "
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table, encoding="ascii") as rows:
            for row in rows:
                if port not in row:
                    continue
                _, near, far, state, _, _, _, account, *_ = row.split()
                if state == _ESTABLISHED and _same(
                    [_endpoint(near), _endpoint(far)], [client, server]
                ):
                    return int(account)
    return None


def _is_held_by_own_process(client: Endpoint, server: Endpoint) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid() and any(
                held.raddr and _same([held.laddr, held.raddr], [client, server])
                for held in process.net_connections("tcp")
            ):
                return True
    return False


def _endpoint(listed: str) -> Endpoint:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    host, port = listed.split(":")
    words = (int(host[start : start + 8], 16) for start in range(0, len(host), 8))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return str(ipaddress.ip_address(packed)), int(port, 16)


def _same(ones: Sequence[Sequence[Any]], others: Sequence[Endpoint]) -> bool:
    def plain(endpoint: Sequence[Any]) -> tuple[object, int]:
        host = ipaddress.ip_address(endpoint[0])
        return getattr(host, "ipv4_mapped", None) or host, endpoint[1]

    return list(map(plain, ones)) == list(map(plain, others))
