import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.command_line import ROOT, CommandLine
from tests.support.environments import environment
from tests.support.extremes import DIGESTS, TEXT, write_extremes
from tests.support.history import write_history
from tests.support.scripts import TRAINING
from tests.support.supervised import eventually
from tracker.history import spark_session
from tracker.store.views import VIEWS

SMALL = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
SETTINGS = f"""
spark.driver.memory 512m
spark.executor.memory 512m
spark.driver.extraJavaOptions {SMALL}
spark.executor.extraJavaOptions {SMALL}
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def published(one, history):
    one.finish("run")
    one("publish")
    return one


def test_a_master_that_is_misspelt_or_does_not_answer_is_named(published):
    def ask(master, code):
        [line] = published("sql", "--spark", master, "FROM runs", code=code).stderr.splitlines()
        return line

    assert "is not a Spark master" in ask("127.0.0.1:7077", 2)
    assert "needs a host and a port" in ask("spark://127.0.0.1", 2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        master = f"spark://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"{master} does not answer: Connection refused." in ask(master, 125)


def test_a_missing_spark_or_java_is_named(published, monkeypatch, tmp_path):
    def refusal():
        return published.refusal("sql", "--spark", "local", "FROM runs")

    monkeypatch.setitem(sys.modules, "pyspark", None)
    assert "Install tracker's `spark` extra" in refusal()
    monkeypatch.setattr(spark_session, "find_spec", lambda name: name)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert f"JAVA_HOME ({tmp_path}) holds no Java" in refusal()
    monkeypatch.delenv("JAVA_HOME")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Spark needs Java" in refusal()


class Spark:
    """The documented cluster, and commands on it."""

    def __init__(self, stack, folder):
        (folder / "spark-defaults.conf").write_text(SETTINGS)
        self._stack, self._python = stack, environment("spark").python
        # Far from UTC, where a time that is taken for a local one shows.
        variables = {"PYTHONPATH": str(ROOT), "SPARK_CONF_DIR": str(folder), "TZ": "NPT-5:45"}
        self._options = {"env": os.environ | variables, "cwd": folder}
        self.cluster = self._start("-m", "tracker.history.cluster", "--port", "0")
        self.master = self.cluster.stdout.readline().strip()
        assert self.master.startswith("spark://127.0.0.1:")

    def _start(self, *arguments):
        process = subprocess.Popen([self._python, *arguments], **PIPES, **self._options)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def command(self, *arguments):
        command = [self._python, "-m", "tracker", "sql", "--spark", self.master, *arguments]
        return subprocess.run(command, capture_output=True, text=True, **self._options)

    def keep_a_driver(self):
        self._driver = self._start(ROOT / "tests/tracker/history/one_driver.py", self.master)

    def __call__(self, *arguments, code=0):
        """What it prints: the answer, or else one line on what is wrong."""
        print(json.dumps(arguments), file=self._driver.stdin, flush=True)
        exit_code, out, errors = json.loads(self._driver.stdout.readline())
        assert exit_code == code, errors
        assert (out, errors.count("\n")) == ("", 1) if code else errors == ""
        return errors if code else out

    def rows(self, query):
        return json.loads(self("--format=json", query))

    def processes(self):
        tops = (self.cluster.pid, self._driver.pid)
        return [child for pid in tops for child in psutil.Process(pid).children(recursive=True)]


@pytest.mark.heavy
def test_a_cluster_answers_as_duckdb_does(one, other, tmp_path, monkeypatch):
    """One test, so that one cluster serves it however the tests are shared out."""
    history = tmp_path / "it's [step=1] {a,b} %20*"
    monkeypatch.setenv("TRACKER_HISTORY", str(history))
    (tmp_path / "train.py").write_text(f"{TRAINING}\nfor _ in range(3): train_step()\n")
    recorded = CommandLine(other.data)
    recorded("run", "--name", "real", "--", sys.executable, "train.py")
    other("publish")
    write_history(one.data)
    write_extremes(one.data)
    one("publish")
    one("tag", "short", "--name", "renamed")
    one("publish")
    one("pull", "real")
    with contextlib.ExitStack() as stack:
        spark = Spark(stack, tmp_path)
        the_command_prints_the_answer_alone(spark)
        spark.keep_a_driver()
        every_view_has_the_same_rows(spark, one)
        extreme_values_are_found_and_ordered_alike(spark, one)
        the_formats_are_the_same(spark, one)
        a_query_only_reads(spark, history)
        a_missing_file_fails_the_query(spark, history)
        started = two_workers_run_and_all_listen_on_loopback(spark)
    eventually(lambda: not any(map(is_alive, started)))


def the_command_prints_the_answer_alone(spark):
    done = spark.command("--format=json", "SELECT max(digest) AS digest FROM checksums;")
    assert (done.returncode, json.loads(done.stdout)) == (0, [{"digest": DIGESTS[-1]}]), done.stderr
    assert all(line.startswith("tracker: waiting for") for line in done.stderr.splitlines())


def every_view_has_the_same_rows(spark, local):
    for view in VIEWS:
        query = ("--format=json", f"SELECT * FROM {view.name}")
        expected = sorted(map(json.dumps, json.loads(local("sql", *query).stdout)))
        assert expected
        assert sorted(map(json.dumps, json.loads(spark(*query)))) == expected, view.name


def extreme_values_are_found_and_ordered_alike(spark, local):
    query = f"""
        SELECT 'nan' AS test, count(*) AS n FROM metrics WHERE value = CAST('NaN' AS DOUBLE)
        UNION ALL SELECT 'above', count(*) FROM steps WHERE loss > 1e30
        UNION ALL SELECT 'zero', count(*) FROM metrics WHERE value = 0
        UNION ALL SELECT 'digest', count(*) FROM checksums WHERE digest = '{DIGESTS[-1]}'
        UNION ALL SELECT 'text', count(*) FROM runs WHERE name LIKE '%${{env:HOME}}%'
        UNION ALL SELECT 'group', count(*) FROM runs WHERE "group" IS NULL"""
    found = {row["test"]: row["n"] for row in spark.rows(query)}
    assert found == dict(local.rows(query))
    assert all(found.values())
    assert spark.rows("SELECT max(loss) AS loss FROM steps") == [{"loss": "NaN"}]


def the_formats_are_the_same(spark, local):
    query = """SELECT name, tags, config AS renamed, started_at, archived, final_loss, name
        FROM runs ORDER BY run_id -- a comment"""
    for form in ("table", "csv", "json"):
        assert spark(f"--format={form}", query) == local("sql", f"--format={form}", query).stdout
    assert spark("--format=csv", "SELECT name FROM runs WHERE false") == "name\n"
    assert len(spark("--format=csv", "SELECT * FROM range(25000)").splitlines()) == 25_001
    [row] = spark.rows(
        """SELECT named_struct('at', array(TIMESTAMP_LTZ '2024-03-01 12:00:00')) AS nested,
            get_json_object(config, '$.nested.list[2]') AS text, 1.50 AS exact,
            abs(final_loss) < double('inf') AS finite
        FROM runs WHERE run_id = '_lr=0.1'"""
    )
    at = {"at": ["2024-03-01T12:00:00+00:00"]}
    assert row == {"nested": at, "text": TEXT, "exact": 1.5, "finite": False}
    assert {row["tableName"] for row in spark.rows("SHOW TABLES")} == {v.name for v in VIEWS}
    assert "Physical Plan" in spark("EXPLAIN SELECT * FROM steps").splitlines()[0]


def a_query_only_reads(spark, history):
    before = sorted(history.parent.rglob("*"))
    for change in (
        "INSERT INTO steps SELECT * FROM steps",
        "FROM steps INSERT OVERWRITE TABLE steps SELECT *",
        "WITH few AS (SELECT * FROM steps) INSERT INTO steps SELECT * FROM few",
        f"INSERT OVERWRITE DIRECTORY '{history.parent}/out' USING parquet SELECT 1",
        "/* show */ DROP VIEW steps",
    ):
        assert "read-only" in spark(change, code=2)
    assert sorted(history.parent.rglob("*")) == before
    assert "the query is empty" in spark("/* nothing */", code=2)
    assert "Syntax error" in spark("SELEC 1", code=2)
    assert "`loss`" in spark("SELECT los FROM steps", code=2)
    assert "Division by zero" in spark("--format=csv", "SELECT step / 0 FROM steps", code=2)


def a_missing_file_fails_the_query(spark, history):
    next(history.glob("data/long/*/steps.parquet")).unlink()
    assert "Spark cannot read the history" in spark("SELECT count(*) FROM steps", code=125)


def two_workers_run_and_all_listen_on_loopback(spark):
    def executors():
        for process in spark.processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # Spark starts short-lived ones too
                if "ExecutorBackend" in " ".join(process.cmdline()):
                    yield process

    eventually(lambda: len({executor.ppid() for executor in executors()}) == 2)
    sockets = []
    for process in spark.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    hosts = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    return spark.processes()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
