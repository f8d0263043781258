"""From the list of runs to the cause of a fault, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.command_line import CommandLine
from tests.support.supervised import Supervised, events, eventually, python_job
from tests.support.writing import NAMES, WrittenRun
from tracker.runners.probe.events import MetricsEvent

HANGS = """
announce("job")
wait_for("go")
import torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    announce(f"rank{rank}")
    dist.init_process_group("gloo", "file://" + os.path.abspath("meet"), rank=rank, world_size=2)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    if rank == 1:
        announce("stuck")
        time.sleep(3600)  # the culprit
    dist.all_reduce(torch.ones(1))  # the victim

mp.start_processes(train, nprocs=2, start_method="fork")
"""

TRAINS = """
import sys, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
model[0].weight.register_hook(lambda gradient: gradient * float(sys.argv[1]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.randn(64, 8), 8):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


def test_from_the_list_of_runs_to_the_parameter_that_drifts(tab, served):
    WrittenRun(served, "drifting", ranks=4).step(11).step(9, drifted=[2]).end()
    page = tab.open(q="drifting")
    expect(page.get_by_role("heading", name=re.compile("needs? attention"))).to_be_visible()
    expect(page.locator("tbody")).to_contain_text("1 error")
    page.locator("tbody").get_by_role("link", name="drifting").click()
    expect(page.locator(".finding .summary")).to_contain_text("Rank 2")
    expect(tab.chart("Loss").locator(".annotation")).to_have_text(["replica_desync"])
    expect(tab.chart("Agreement and overflow")).to_contain_text("differs")

    page.get_by_role("link", name=NAMES[1]).click()
    expect(page.get_by_text("Replicas of 1 parameter differ at step 12.")).to_be_visible()
    expect(page.locator(".short tbody td")).to_have_text([NAMES[1], "rank 2"])
    expect(tab.chart("Norm").locator(".legendtext")).to_have_text(["ranks 0-1, 3", "rank 2"])
    expect(page.locator(".tile.error")).to_have_text(["2"])

    tab.drawn()
    click = "(chart) => chart.emit('plotly_click', {points: [{x: 5, data: {}}]})"
    tab.chart("Agreement and overflow").evaluate(click)
    expect(page.get_by_text("No parameter differs from its replicas at step 5.")).to_be_visible()

    page.go_back()
    expect(page.get_by_text("Replicas of 1 parameter differ at step 12.")).to_be_visible()
    page.go_back()
    expect(page.locator(".finding .summary")).to_contain_text("Rank 2")
    page.go_back()
    expect(page.get_by_placeholder("Search")).to_have_value("drifting")


def test_a_job_that_hangs_after_its_supervisor_died_is_traced_to_its_line(tab, served):
    cli = CommandLine(served)
    job = python_job(cli.cwd, HANGS)
    with Supervised(cli, served, "--name", "orphan", "--hang-timeout", "3", "--", *job) as run:
        run.announced("job")
        run.process.kill()
        run.process.wait()
        run.release()
        for name in ("rank0", "rank1", "stuck"):
            eventually((cli.cwd / f"{name}.pid").exists)
            run.announced(name)

        page = tab.open(q="orphan")
        expect(page.locator("tbody .pill").first).to_have_text("hung")
        page.locator("tbody").get_by_role("link", name="orphan").click()
        page.get_by_role("link", name="Who waits for whom").first.click()
        expect(page.locator(".blamed .stack")).to_contain_text("time.sleep(3600)  # the culprit")
        expect(page.locator(".stack").last).to_contain_text("# the victim")
        picture = tab.chart("Who waits for whom").locator(".annotation")
        expect(picture.filter(has_text="rank 0")).to_contain_text("in all_reduce")
    assert events(served, "finding") == []


def test_two_ticked_runs_are_compared_down_to_the_parameter(tab, served, launcher, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TRAINS)
    for name, factor in (("pair-plain", 1), ("pair-scaled", 2)):
        launcher.record(served, script, factor, name=name)
    page = tab.open(q="pair-")
    for count, name in enumerate(("pair-plain", "pair-scaled"), 1):
        page.get_by_label(f"Select {name}").click()
        expect(page.get_by_text(f"{count} selected")).to_be_visible()
    page.locator(".buttons").get_by_role("link", name="Compare").click()
    verdict = page.locator('[data-fact="Verdict"]')
    expect(verdict).to_have_text("Diverged")
    expect(page.locator(".finding .chips code")).to_have_text(["0.weight"])
    names = ["pair-plain (reference)", "pair-scaled (candidate)"]
    expect(tab.chart("Loss").locator(".legendtext")).to_have_text(names)
    expect(tab.chart("Differences, against what rounding explains")).to_contain_text(
        "first divergence"
    )
    expect(page.get_by_role("heading", name="Difference in 0.weight")).to_be_visible()


def test_a_report_draws_its_charts_with_no_server(browser, cli, data):
    name = "</script><script>window.hit = 1</script>"
    run = WrittenRun(data, name, ranks=3).step(4).step(3, drifted=[1])
    run.ranks[0].write(MetricsEvent(step=1, values={name: 0.5}))
    run.end()
    cli("report", "latest")
    with Tab(browser) as tab:
        page = tab.page
        page.goto((cli.cwd / f"tracker-report-{run.id}.html").as_uri())
        expect(page.get_by_role("heading", name=name)).to_have_count(2)
        expect(page.locator(".finding .summary")).to_contain_text(NAMES[1])
        expect(page.locator(".chart", has_text="diverged").first).to_be_visible()
        expect(page.locator(".chart:not(:has(.main-svg))")).to_have_count(0)
        assert page.evaluate("window.hit") is None
