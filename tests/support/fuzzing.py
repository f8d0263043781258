"""Seeded damage, and a process with a cap on memory and on processor time to survive it in."""

import resource
import subprocess
import sys

import pytest

from tests.support.command_line import ROOT

MEMORY_BYTES = 2 << 30
_TROUBLE = [
    *(b"\0", b"\n", b"\r", b'"', b",", b"{", b"[" * 2000, b"\xff\xff\xff\x7f", b"\xed\xa0\x80"),
    *(b"-1", b"1e999", b"9" * 5000, b"NaN", b"null", b"\\ud800", b"*a", b'{"crc":"'),
]


def rounds(quick, long):
    """A test's two sizes."""
    return pytest.mark.parametrize("rounds", [quick, pytest.param(long, marks=pytest.mark.heavy)])


def mutated(content, random):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 8])):
        start = random.randrange(len(content) + 1)
        end = min(len(content), start + random.choice([1, 1, 4, 64, 4096]))
        match random.randrange(12):
            case 0:
                del content[start:]
            case 1:
                del content[start:end]
            case 2:
                content[start:start] = content[start:end]
            case 3 | 4:
                content[start:end] = bytes(end - start)
            case 5 | 6 | 7:
                content[start : start + random.randrange(2)] = random.choice(_TROUBLE)
            case _:
                content[start:end] = random.randbytes(end - start)
    return bytes(content)


def capped(seconds):
    """Options for a child process. Processor time does not depend on how busy the machine is."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

    return {"preexec_fn": cap}


def call_capped(function, *args, seconds):
    """Calls a test module's function, with plain arguments, in a process of its own."""
    code = f"import runpy; runpy.run_path({function.__code__.co_filename!r})"
    code += f"[{function.__name__!r}](*{args!r})"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **capped(seconds))
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-300:]}\n{done.stderr}"
