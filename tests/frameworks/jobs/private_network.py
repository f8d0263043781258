"""Runs `python ARGUMENTS` in a network of its own, which has nothing but loopback.

OneFlow's ranks listen on every interface, and have no setting against it.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

NEW_USER, NEW_NETWORK, SET_FLAGS, UP = 0x10000000, 0x40000000, 0x8914, 1

user, group = os.getuid(), os.getgid()
if ctypes.CDLL(None, use_errno=True).unshare(NEW_USER | NEW_NETWORK):
    sys.exit(f"This test needs user namespaces: {os.strerror(ctypes.get_errno())}.")
Path("/proc/self/setgroups").write_text("deny")
Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
with socket.socket() as control:
    fcntl.ioctl(control, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
