"""What a script finds of its run when it comes back to it."""

import signal
import sys

SUMMARISED = """
import copy, os, sys, tracker
run = tracker.init(id="job", resume="allow")
run.define_metric("v", summary="min")
run.define_metric("val/*", summary="first,max,mean")
for value in map(float, sys.argv[2:]):
    run.log({"v": value, "val/score": 10 * value, "plain": value})
print(run.summary["v"], type(copy.copy(run.summary["v"])).__name__, flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
"""


def test_a_summary_spans_all_attempts_even_one_killed_before_it_wrote_its_own(scripts):
    command = [sys.executable, scripts.write(SUMMARISED)]
    scripts.start([*command, "killed", "0.9", "0.2", "0.5"], code=-signal.SIGKILL)
    assert scripts.start([*command, "ends", "0.7", "0.5", "0.8"]).stdout == "0.2 float\n"
    scores = {"val/score.first": 9, "val/score.max": 9, "val/score.mean": 6}
    assert scripts.run.description.summary == {"v": 0.2, "plain": 0.8, **scores}


def test_a_call_with_many_keys_outlasts_a_kill_and_counts_in_the_resumed_summary(scripts):
    source = """
        import os, numpy, tracker
        run = tracker.init(id="job", resume="allow")
        run.define_metric("k7", summary="min")
        run.log({f"k{n}": numpy.float32(n + run.step) for n in range(100)})
        print(run.step, run.summary["k7"], flush=True)
        os.kill(os.getpid(), 9)
    """
    said = [scripts.python(source, code=-signal.SIGKILL).stdout for _ in range(2)]
    assert said == ["1 7.0\n", "2 7.0\n"]
    logged = [(step, {f"k{n}": n + step for n in range(100)}) for step in range(2)]
    assert sorted(scripts.run.metrics, key=lambda row: row[0]) == logged


def test_a_resumed_script_reads_its_hyperparameters_and_never_a_mask(scripts):
    kept = {"d_token": 192, "instance_token": "sks", "prompt": "Be ***brief***"}
    secrets = {"hf_token": "made-up", "data": "s3://id:made-up@bucket/a"}
    config = kept | secrets | {"db": {"host": "h", "password": "made-up"}}
    scripts.python(f"import tracker; tracker.init(id='job', config={config})")
    done = scripts.python("import tracker; print(tracker.init(id='job', resume='must').config)")
    assert done.stdout == f"{kept | {'db': {'host': 'h'}}}\n"
    assert scripts.run.description.config["hf_token"] == "***"


def test_an_id_that_is_unfit_for_a_path_is_resumed_and_is_no_other_id(scripts):
    scripts.python("""
        import tracker
        for given, resumed in [("exp 1", False), ("exp  1", False), ("é", False), ("exp 1", True)]:
            with tracker.init(id=given) as run:
                assert (run.id, run.resumed) == (given, resumed)
                run.log({"a": 1})
    """)
    assert [len(run.metrics) for run in scripts.runs] == [2, 1, 1]


def test_a_job_killed_in_a_pause_has_its_last_values_in_the_summary(scripts):
    source = """
        import os, pathlib, time, tracker
        run = tracker.init()
        run.log({"accuracy": 0.1}), run.log({"accuracy": 0.9})
        logs, until = pathlib.Path(run.dir).parent, time.monotonic() + 60
        while time.monotonic() < until:
            if any('"summary":{"accuracy":0.9}' in log.read_text() for log in logs.glob("*.jsonl")):
                break
            time.sleep(0.1)
        os.kill(os.getpid(), 9)
    """
    scripts.python(source, code=-signal.SIGKILL)
    assert scripts.run.description.summary == {"accuracy": 0.9}
