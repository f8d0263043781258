"""The supervisor decodes each line once and runs the detectors once, for itself and the store."""

import json
import subprocess
import sys

from tests.support.supervised import LIMIT_S, python_job
from tracker.store import Store

# `tracker run`, counting what is decoded and what the detectors are shown.
COUNTING = """
import atexit, collections, json
from tracker.cli import main
from tracker.logs import reader
from tracker.monitor.run_analysis import RunAnalysis

decoded, analysed = collections.Counter(), collections.Counter()
intact, see = reader.intact, RunAnalysis.see

def counted_intact(line):
    decoded[line.decode()] += 1
    return intact(line)

def counted_see(self, log, events, *rest):
    analysed[log] += len(events)
    return see(self, log, events, *rest)

reader.intact, RunAnalysis.see = counted_intact, counted_see
atexit.register(lambda: print(json.dumps([decoded, analysed])))
main()
"""
JOB = """
    probe = become_rank()
    for step in range(1, 401):
        probe.emit(events.StepEvent(step=step, loss=1.0))
        time.sleep(0.005)
        if step == 200:
            wait_for(os.environ["TRACKER_DIR"] + "/tracker.duckdb")
"""


def test_each_line_is_decoded_once_and_analysed_once_and_is_in_the_store(cli, data, tmp_path):
    command = [sys.executable, "-c", COUNTING, "run", "--", *python_job(tmp_path, JOB)]
    done = subprocess.run(
        command, cwd=tmp_path, env=cli.env, capture_output=True, text=True, timeout=LIMIT_S
    )
    assert done.returncode == 0, done.stderr
    decoded, analysed = json.loads(done.stdout)
    [run] = data.runs()
    lines = {log.name: log.path.read_text().splitlines() for log in run.logs()}
    assert decoded.keys() == {line for own in lines.values() for line in own}
    # Rather than wait for the store, detection decodes the few lines that both reach at once.
    assert sum(decoded.values()) < 1.25 * len(decoded)
    assert analysed == {name: len(own) for name, own in lines.items()}

    stored = Store(data).rows("SELECT status, count(*) AS n FROM runs, steps GROUP BY ALL")
    assert stored == [{"status": "finished", "n": 400}]
