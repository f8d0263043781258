"""A job under `tracker run` behaves as it does alone."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest

from tests.support.supervised import (
    Supervised,
    default_signals,
    events,
    eventually,
    python_job,
)

SIGNAL_COUNTER = """
    def note(number, frame):
        os.write(1, f"got {signal.Signals(number).name}\\n".encode())

    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], note)
    announce("job")
    wait_for("go")
"""


def received(run):
    return [line.split()[1] for line in run.output.splitlines() if line.startswith("got ")]


def settle(run):
    """Signals are passed on in order, so once this one is through, nothing else is under way."""
    run.process.send_signal(signal.SIGUSR2)
    eventually(lambda: "SIGUSR2" in received(run))
    run.release()
    assert run.wait() == 0


def test_stdin_output_descriptors_and_the_exit_code_are_the_jobs(cli, data, tmp_path):
    (tmp_path / "input").write_text("question\n")
    with (tmp_path / "input").open() as stdin, (tmp_path / "extra").open("w") as extra:
        job = python_job(
            tmp_path,
            f"""
            print(input().upper(), sys.argv[1:], end="\\r")
            os.write({extra.fileno()}, b"extra")
            sys.exit(7)
            """,
        )
        options = {"stdin": stdin, "pass_fds": [extra.fileno()]}
        done = cli("run", "--", *job, "--name", "a b", "--", code=7, **options)
    assert done.stdout == "QUESTION ['--name', 'a b', '--']\n"
    assert (tmp_path / "extra").read_text() == "extra"
    assert "Run job (" in done.stderr and "No step was seen" in done.stderr
    assert [event.code for event in events(data, "ended")] == [7]


def test_death_by_a_signal_gives_128_and_its_number(cli, data):
    cli("run", "sh", "-c", "kill -9 $$", code=137)
    assert [event.code for event in events(data, "ended")] == [-9]


def test_signals_to_tracker_alone_or_to_its_group_arrive_once_each(cli, data, tmp_path):
    names = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1"]
    with Supervised(cli, data, *python_job(tmp_path, SIGNAL_COUNTER)) as run:
        run.announced("job")
        for deliver in (os.kill, os.killpg):
            for name in names:
                sent = len(received(run)) + 1
                deliver(run.process.pid, signal.Signals[name])
                eventually(lambda n=sent: len(events(data, "signal")) == n <= len(received(run)))
        settle(run)
    assert received(run) == [*names, *names, "SIGUSR2"]


def test_the_job_has_the_terminal_and_gets_ctrl_c_once(cli, data, tmp_path):
    def take_terminal():
        default_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    keyboard, terminal = pty.openpty()
    reader = """
    assert os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()
    print("typed", input(), flush=True)
    """
    job = python_job(tmp_path, reader + SIGNAL_COUNTER)
    with Supervised(cli, data, *job, stdin=terminal, preexec_fn=take_terminal) as run:
        os.write(keyboard, b"yes\n")
        run.announced("job")
        os.write(keyboard, b"\x03")
        eventually(lambda: events(data, "signal") and received(run))
        settle(run)
    os.close(keyboard)
    os.close(terminal)
    assert "typed yes" in run.output
    assert received(run) == ["SIGINT", "SIGUSR2"]


def test_a_signal_that_nohup_ignores_stays_ignored_in_the_job(cli):
    check = "import signal; assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN"
    cli(
        *("run", sys.executable, "-c", check),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )


@pytest.mark.parametrize(
    ("deliver", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_an_interrupted_job_leaves_no_process(cli, data, tmp_path, deliver, number):
    job = python_job(
        tmp_path,
        """
        for name in ("worker", "stopped", "orphan"):
            if os.fork() == 0:
                os.setsid()
                if name == "orphan" and os.fork():
                    os._exit(0)
                announce(name)
                wait_for("never")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        announce("launcher")
        wait_for("never")
        """,
    )
    with Supervised(cli, data, *job) as run:
        for name in ("launcher", "worker", "orphan"):
            run.announced(name)
        run.announced("stopped").suspend()
        deliver(run.process.pid, number)
        assert run.wait() == 128 + number
        assert run.survivors() == []


def test_a_script_under_a_shell_wrapper_gets_time_to_save_on_sigterm(cli, data, tmp_path):
    python, script = python_job(
        tmp_path,
        """
        def save(number, frame):
            open("checkpoint", "w").close()
            os._exit(0)

        signal.signal(signal.SIGTERM, save)
        announce("job")
        wait_for("never")
        """,
    )
    with Supervised(cli, data, "sh", "-c", f'"$0" {script}; echo done', python) as run:
        run.announced("job")
        run.process.terminate()
        assert run.wait() == 143
        assert run.survivors() == []
    assert (tmp_path / "checkpoint").exists()


def test_a_daemon_that_a_finished_job_leaves_is_left_alone(cli, data, tmp_path):
    source = 'announce("daemon") or wait_for("never") if os.fork() == 0 else wait_for("go")'
    with Supervised(cli, data, *python_job(tmp_path, source)) as run:
        daemon = run.announced("daemon")
        run.release()
        assert run.wait() == 0
        assert run.survivors() == [daemon]


def test_the_job_outlives_a_killed_supervisor_with_its_output(cli, data, tmp_path):
    job = python_job(tmp_path, 'announce("job"); wait_for("go"); print("still here")')
    with Supervised(cli, data, *job) as run:
        run.announced("job")
        run.process.kill()
        run.wait()
        run.release()
        eventually(lambda: "still here" in run.output)


def test_a_closed_stderr_does_not_change_the_exit_code(cli):
    reader, writer = os.pipe()
    os.close(reader)
    cli("run", "sh", "-c", "exit 5", code=5, stdout=subprocess.DEVNULL, stderr=writer)
    os.close(writer)


def test_a_killed_rank_is_recorded_with_its_signal_and_its_resources(cli, data, tmp_path):
    job = python_job(
        tmp_path,
        """
        if os.fork() == 0:
            become_rank()
            announce("rank")
        wait_for("go")
        """,
    )
    with Supervised(cli, data, *job) as run:
        rank = run.announced("rank")
        eventually(lambda: any("cpu_percent" in e.values for e in events(data, "system")))
        rank.kill()
        eventually(lambda: events(data, "reaped"))
        run.release()
        assert run.wait() == 0
    assert [e.code for e in events(data, "reaped") if e.pid == rank.pid] == [-9]
    sample = events(data, "system")[0]
    assert sample.pid == rank.pid and sample.values["memory_bytes"] > 1_000_000
