"""What the head of a run's pages says of its progress, and Overview of its alerts and summary."""

import html
import itertools
import re
import time

import pytest

from tests.support.writing import WrittenRun
from tracker.render.figures import panels
from tracker.render.figures.heading import heading
from tracker.runners.probe.events import AlertEvent, MetricsEvent, RunEvent
from tracker.store import Store


def assessed(data, run):
    store = Store(data)
    store.sync()
    return store, store.assessment(run.id)


def facts(data, run):
    return dict(re.findall(r'data-fact="(.*?)">(.*?)<', heading(*assessed(data, run))))


def test_the_time_left_follows_from_the_latest_steps_of_the_last_attempt(data, monkeypatch):
    clock = [time.time() - 7_000]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    ticks = itertools.count(step=1_000)  # the names of logs must differ
    monkeypatch.setattr(time, "time_ns", lambda: int(clock[0] * 1e9) + next(ticks))
    run = WrittenRun(data, config={"max_steps": 520})

    def take(steps, seconds):
        for _ in range(steps):
            clock[0] += seconds
            run.step()

    take(100, 30)
    clock[0] += 3_000
    run.start(2, resumed_at=100)
    take(20, 3)
    clock[0] += 2
    shown = facts(data, run)
    assert (shown["Steps"], shown["Towards max_steps"]) == ("120", "23% of 520")
    assert (shown["Per step"], shown["Last step"]) == ("3.0 s", "2.0 s ago")
    assert shown["Time left"] == "about 20 min"
    assert facts(data, run.end()).keys().isdisjoint({"Per step", "Last step", "Time left", "Loss"})


@pytest.mark.parametrize("planned", [-1, 2, "many", None, True])
def test_a_setting_that_is_no_goal_gives_no_progress(data, planned):
    shown = facts(data, WrittenRun(data, config={"max_steps": planned}).step(3))
    assert shown.keys().isdisjoint({"Towards max_steps", "Time left"})


def test_logged_steps_are_not_taken_for_the_optimizer_s(data):
    run = WrittenRun(data, ranks=1, config={"max_steps": 100})
    for step in range(3):
        run.ranks[0].write(MetricsEvent(step=step, values={"loss": 0.5}))
    shown = facts(data, run)
    assert "Last step" in shown
    assert shown.keys().isdisjoint({"Towards max_steps", "Time left"})


def test_alerts_come_newest_first_and_evaluation_leads_the_latest_values(data):
    run = WrittenRun(data, ranks=1).step()
    titles = [f"<i>{n}</i>" for n in range(3)]
    for title in titles:
        run.ranks[0].write(AlertEvent(title=title, text="<script>", severity="error"))
    summary = {"<i>": 1, "_step": 3, "note": "text", "done": True, "val": {"loss": 0.25}}
    run.supervisor.write(RunEvent(summary=summary))
    _, assessment = assessed(data, run.end())
    alerts, latest = panels.alerts_panel(assessment), panels.latest_panel(assessment)
    assert re.findall("<b>(.*?)</b>", alerts) == list(map(html.escape, titles[::-1]))
    assert "<script>" not in alerts
    tiles = re.findall("<dt.*?>(.*?)</dt><dd>(.*?)</dd>", latest)
    assert tiles == [("val.loss", "0.25"), ("&lt;i&gt;", "1")]
