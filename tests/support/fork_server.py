"""Starts real ranks by forking a process that has torch loaded: ten times faster than torchrun.

Reads one request per line on stdin, and answers with the ranks' ids and then each one's exit.
"""

import atexit
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel  # noqa: F401


def run_rank(request, rank):
    scratch = Path(request["scratch"])
    output = os.open(scratch / f"output-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    if request["ranks"]:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(request["ranks"]))
    atexit._clear()
    if request["folder"]:
        from tracker.runners.probe import startup, variables

        os.environ[variables.RUN_FOLDER] = request["folder"]
        startup.install(request["folder"])
    code, kept = run_script(request["command"])
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    (scratch / f"done-{rank}").touch()
    # A rank that closes its sockets early could fail a peer that is still reading from them.
    while kept is not None and len(list(scratch.glob("done-*"))) < request["ranks"]:
        time.sleep(0.01)
    os._exit(code)


def run_script(command):
    try:
        if command[0] == "-m":
            sys.argv = command[1:]
            return 0, runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        sys.argv = command
        sys.path.insert(0, os.path.dirname(command[0]))
        return 0, runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        return (stop.code if isinstance(stop.code, int) else int(stop.code is not None)), None
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1, None


def preload(modules):
    """What they print must not pass for an answer."""
    answers = os.dup(1)
    os.dup2(2, 1)
    for module in modules:
        importlib.import_module(module)
    sys.stdout.flush()
    os.dup2(answers, 1)
    os.close(answers)


def serve():
    while line := sys.stdin.readline():
        request = json.loads(line)
        pids = []
        for rank in range(request["ranks"] or 1):
            pids.append(os.fork())
            if pids[-1] == 0:
                try:
                    run_rank(request, rank)
                except BaseException:
                    sys.__excepthook__(*sys.exc_info())
                os._exit(70)
        print(json.dumps(pids), flush=True)
        for _ in pids:
            pid, status = os.wait()
            print(json.dumps([pid, os.waitstatus_to_exitcode(status)]), flush=True)


if __name__ == "__main__":
    preload(sys.argv[1:])
    serve()
