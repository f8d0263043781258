"""Each framework's own launcher and loop, under a real `tracker run`."""

import json
import socket

import pytest

import tracker
from tests.frameworks.case import JOBS, marks
from tests.frameworks.cases import CASES
from tests.support.environments import environment


def run(cli, case, *arguments, code=0):
    """The job's alarms, cause first."""
    home = environment(case.environment)
    with socket.create_server(("127.0.0.1", 0)) as free:
        program, *launcher = case.launcher.format(port=free.getsockname()[1]).split()
    script, *own = case.job.split()
    variables = home.variables | {"PYTHONPATH": cli.env["PYTHONPATH"]} | case.variables
    command = [home.program(program), *launcher, JOBS / script, *own, *arguments]
    cli("run", "--on-hang=kill", "--", *command, env=variables, code=code)
    findings = json.loads(cli.here("findings", "latest", "--json").stdout)
    return [finding for finding in findings if finding["severity"] != "info"]


def rows(query):
    return tracker.sql(query).to_dict("records")


@pytest.mark.parametrize("case", [pytest.param(c, id=c.name, marks=marks(c)) for c in CASES])
def test_a_healthy_job_raises_no_alarm_and_is_recorded_as_the_framework_saw_it(cli, case):
    assert run(cli, case) == []

    assert not rows("SELECT * FROM events WHERE type = 'instrument_failed'")
    recorded = rows("SELECT *, avg(loss) OVER (PARTITION BY step) AS mean_loss FROM steps")
    steps = {(row["rank"], row["step"]): row for row in recorded}
    expected = [(rank, step + 1) for rank in range(case.ranks) for step in range(case.steps)]
    assert sorted(steps) == expected
    lines = [line for file in cli.cwd.glob("reported-*") for line in file.read_text().splitlines()]
    reported = list(map(json.loads, lines))
    assert len({row["step"] for row in reported if {"loss", "mean_loss"} & {*row}}) == case.steps
    for own in reported:
        recorded = {key: float(steps[own["rank"], own["step"]][key]) for key in own}
        assert recorded == pytest.approx(own, rel=case.tolerance, nan_ok=True)

    moved = rows("SELECT parameter, rank FROM checksums GROUP BY ALL HAVING min(norm) < max(norm)")
    assert {row["parameter"] for row in moved} >= set(case.parameters)
    layout = json.loads(cli.here("layout", "latest", "--json").stdout)
    assert case.layout in (None, layout["layout"])
    assert {row["reason"] for row in layout["parameters"]} >= set(case.reasons)
    assert {row["key"] for row in rows("SELECT DISTINCT key FROM metrics")} >= set(case.metrics)
    assert not rows("SELECT rank, step, key FROM metrics GROUP BY ALL HAVING count(*) > 1")
    config = json.loads(rows("SELECT config FROM runs")[0]["config"] or "{}")
    assert {key: config.get(key) for key in case.config} == case.config


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        pytest.param(case, fault, id=f"{case.name}-{fault.name}", marks=marks(case))
        for case in CASES
        for fault in case.faults
    ],
)
def test_a_fault_is_the_first_finding(cli, case, fault):
    alarms = run(cli, case, "--fault", fault.name, code=fault.code)

    assert alarms and alarms[0]["kind"] == fault.kind, alarms
    first = alarms[0]
    assert fault.step in (None, first["step"]), first
    assert fault.rank in (None, *first["ranks"]), first
    assert fault.parameter in (None, *first["parameters"]), first
