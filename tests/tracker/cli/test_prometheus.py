"""`tracker prometheus`, read back with Prometheus's own parser."""

import math
import time
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.writing import WrittenRun
from tracker.runners.probe.events import MetricsEvent
from tracker.store import live_runs

NAME = 'a "b"\\ {c}\n# d'


def samples(text, run):
    return {
        (one.name.removeprefix("tracker_run_"), *map(one.labels.get, extra)): one.value
        for family in text_string_to_metric_families(text)
        for one in family.samples
        if one.labels["run_id"] == run.id
        for extra in [sorted(one.labels.keys() - {"run_id", "name", "project"})]
    }


def test_a_live_run_has_its_step_loss_and_findings(cli, data, monkeypatch):
    began = time.time()
    drifting = WrittenRun(data, NAME, ranks=3).step(4).step(2, drifted=[2])
    drifting.step(drifted=[2], each={0: {"loss": 1.0}, 1: {"loss": 2.0}, 2: {"loss": 6.0}})
    failed = WrittenRun(data).step(loss=math.nan).end(1)
    logging = WrittenRun(data, ranks=1)
    logging.ranks[0].write(MetricsEvent(step=40, values={"train/loss": 0.25}))

    text = cli.here("prometheus").stdout
    found = samples(text, drifting)
    assert (found["step",], found["loss",], found["status", "running"]) == (7, 3.0, 1)
    assert (found["findings", "error"], found["findings", "warning"]) == (1, 0)
    assert found["finding", "replica_desync", "error"] == 1
    assert began - 1 < found["start_time_seconds",] <= found["last_step_time_seconds",]
    assert next(text_string_to_metric_families(text)).samples[0].labels["name"] == NAME
    assert math.isnan(samples(text, failed)["loss",])
    assert [samples(text, failed)["status", one] for one in ("running", "failed")] == [0, 1]
    assert [samples(text, logging)[name,] for name in ("step", "loss")] == [40, 0.25]

    monkeypatch.setattr(live_runs, "ENDED_WITHIN_S", 0)
    cli.here("prometheus", "--file", str(path := cli.cwd / "tracker.prom"))
    assert samples(path.read_text(), drifting) == found
    assert not samples(path.read_text(), failed)


def test_the_endpoint_follows_a_run_and_listens_on_loopback(cli, data):
    run = WrittenRun(data).step(2)
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with cli.start("prometheus", "--port", "0") as server:
        try:
            url = server.stdout.readline().split()[-1]
            (listening,) = psutil.Process(server.pid).net_connections()
            assert listening.laddr.ip == "127.0.0.1"
            for step in (2, 5):
                run.step(step - run.steps)
                with get(url) as answer:
                    found = samples(answer.read().decode(), run)
                assert (found["step",], found["loss",]) == (step, 1 / step)
        finally:
            server.terminate()
