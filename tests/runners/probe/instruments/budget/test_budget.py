import os
from array import array
from pathlib import Path

import pytest
import torch

from tracker.logs.reader import all_events
from tracker.runners.probe.backends.backend import Backend
from tracker.runners.probe.core import Probe, Step
from tracker.runners.probe.events import MeshAxis, ParameterRow, StepEvent
from tracker.runners.probe.instruments.budget.length import MarkChanges
from tracker.runners.probe.instruments.budget.settings import Settings, read_settings
from tracker.runners.probe.instruments.budget.strides import DiskUsage, TimeStride
from tracker.runners.probe.instruments.budget.thinning import Budget, Timer, detail_bytes
from tracker.runners.probe.models.placement import Placements
from tracker.runners.probe.variables import DETAIL_WANTED, SHARDS_NAMED


class Rank:
    """A budget under a clock that the test moves, beside a log that grows as a real one does."""

    def __init__(self, folder, world_size, parameters, monkeypatch):
        self.now, self.number, self.folder = 0.0, 0, folder
        self.measured, self.detailed = [], []
        self._rows = [{}] * parameters
        monkeypatch.setattr(Budget, "clock", staticmethod(lambda: self.now))
        monkeypatch.setattr(Timer, "clock", staticmethod(lambda: self._measuring))
        self._measuring, self.parameters, self.backend = 0.0, [], Backend()
        self.probe = Probe(str(folder.path), [Budget])
        self.probe.take_rank((0, world_size))

    def train(self, steps, seconds):
        budget = self.probe.instrument(Budget)
        for _ in range(steps):
            self.now += seconds
            self.number += 1
            step = Step(self.number, self.backend, rows=self._rows, parameters=self.parameters)
            size = 300
            if budget.measures(step):
                self.measured.append(self.number)
                with budget.timing():
                    self._measuring += 0.1
            if budget.details(step):
                self.detailed.append(self.number)
                size += int(detail_bytes(len(self._rows)))
            self.probe.emit(StepEvent(step=self.number, digests="x" * size))
        assert not self.probe.guard.off - set(self.probe.guard.switched_off)

    def events(self, kind):
        return [event for event in all_events(self.folder.logs()[0]) if kind == event.TYPE]


@pytest.fixture
def rank(data, monkeypatch):
    def start(world_size=1, parameters=300, **environment):
        # The default cap also heeds this machine's free disk, which no test may depend on.
        for name, value in ({"TRACKER_SIZE_CAP": "off"} | environment).items():
            monkeypatch.setenv(name, value)
        return Rank(data.new_run(), world_size, parameters, monkeypatch)

    return start


def test_a_small_job_is_whole_however_fast_it_steps(rank):
    job = rank(world_size=8)
    job.train(2000, seconds=0.001)
    assert job.detailed == list(range(1, 2001))
    assert not job.events("thinned")


def test_a_thousand_ranks_stay_within_fifty_gigabytes_a_day(rank):
    job = rank(world_size=1024)
    job.train(86_400, seconds=1)
    assert 30e9 < job.folder.logs()[0].size * 1024 <= 50e9
    assert job.measured == list(range(1, 86_401))
    changes = job.events("thinned")
    assert 1 <= len(changes) <= 4
    last = changes[-1]
    assert (last.what, last.reason) == ("detail", "disk")
    since = range(last.step, 86_401)
    assert [n for n in job.detailed if n in since] == [n for n in since if n % last.every == 0]


def test_ranks_that_thin_differently_still_share_steps(rank):
    detailed = []
    for seconds in (1, 3):
        job = rank(world_size=1024)
        job.train(3000, seconds)
        detailed.append({number for number in job.detailed if number > 2000})
    assert set() < detailed[0] < detailed[1]


def test_the_first_steps_are_whole_under_any_budget(rank):
    job = rank(TRACKER_DISK_BUDGET="1KB")
    job.train(100, seconds=1)
    assert job.detailed[:8] == list(range(1, 9))
    assert max(job.detailed) < 20


def test_steps_are_whole_for_a_while_after_each_alarm(rank):
    job = rank(TRACKER_DISK_BUDGET="1KB")
    job.train(100, seconds=1)
    for alarm in (1, 2):
        job.folder.ask_for_detail()
        os.utime(job.folder.path / DETAIL_WANTED, (alarm, alarm))
        first = job.number + 1
        job.train(100, seconds=1)
        assert [n for n in job.detailed if n >= first] == list(range(first, first + 16))
    reasons = [(event.step, event.reason) for event in job.events("thinned")]
    assert reasons[-2:] == [(201, "finding"), (217, "disk")]


def test_near_the_size_cap_a_run_is_whole_while_it_is_small_and_says_when_that_ends(
    rank, data, capfd, snapshot
):
    job = rank(TRACKER_SIZE_CAP="10MB")
    earlier = data.new_run().path / "rank.jsonl"
    earlier.write_bytes(bytes(8_200_000))
    DiskUsage(str(job.folder.path), 10e6).walk()
    job.train(15, seconds=1)  # about 6 kB a step, and its own share is 100 kB
    assert job.detailed == list(range(1, 16)) and not capfd.readouterr().err
    job.train(49, seconds=1)
    assert [step for step in job.detailed if step > 24] == [32, 48, 64]
    assert [(e.every, e.reason) for e in job.events("thinned")] == [(16, "size_cap")]
    assert capfd.readouterr().err == snapshot
    assert earlier.stat().st_size == 8_200_000


def test_a_disk_smaller_than_the_cap_counts_as_the_cap(data):
    folder = data.new_run()
    Path(folder.path, "folder-size").write_text("900 100\n")
    assert DiskUsage(str(folder.path), 1e6).fullness(written=500) == pytest.approx(0.9)


def test_a_time_budget_thins_by_what_measuring_alone_costs():
    stride = TimeStride(share=0.01)
    for number in range(1, 2000):
        measuring = 0.03 * (number % stride.stride == 0)
        stride.count(1 + measuring, measuring)
        stride.review()
    assert stride.stride == 4


def test_a_time_budget_skips_whole_measures_and_says_so(rank):
    job = rank(TRACKER_TIME_BUDGET="1%")
    job.train(64, seconds=1)
    assert job.measured == job.detailed == [*range(1, 9), 16, 32, 48, 64]
    (event,) = job.events("thinned")
    assert (event.step, event.every, event.what) == (9, 16, "measures")


def test_a_backend_whose_checksums_are_slow_is_measured_rarely_and_says_so(rank):
    job = rank()
    job.backend.min_stride = lambda parameters: 64
    job.train(128, seconds=1)
    assert job.measured == [*range(1, 9), 64, 128]
    (event,) = job.events("thinned")
    assert (event.step, event.every, event.what, event.reason) == (9, 64, "measures", "time")


def test_a_budget_that_is_switched_off_thins_nothing(rank):
    job = rank(TRACKER_DISK_BUDGET="1KB", TRACKER_OFF="budget")
    job.train(50, seconds=1)
    assert job.detailed == list(range(1, 51))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("TRACKER_TIME_BUDGET", "2%", Settings(time_share=0.02)),
        ("TRACKER_TIME_BUDGET", "0.05", Settings(time_share=0.05)),
        ("TRACKER_DISK_BUDGET", "1.5 GB", Settings(bytes_a_day=1.5e9)),
        ("TRACKER_DISK_BUDGET", "off", Settings(bytes_a_day=None)),
        ("TRACKER_SIZE_CAP", "2GiB", Settings(size_cap=2**31)),
        ("TRACKER_SIZE_CAP", "", Settings()),
    ],
)
def test_settings_are_read(name, text, expected):
    assert read_settings({name: text}) == (expected, [])


@pytest.mark.parametrize("text", ["lots", "-1", "0", "nan", "5 parsecs"])
@pytest.mark.parametrize("name", ["TRACKER_TIME_BUDGET", "TRACKER_SIZE_CAP"])
def test_a_wrong_setting_is_left_at_its_default(name, text):
    settings, problems = read_settings({name: text})
    assert (settings, len(problems)) == (Settings(), 1)


def test_wrong_settings_are_named(rank, capfd, snapshot):
    rank(TRACKER_TIME_BUDGET="lots", TRACKER_SIZE_CAP="5 parsecs")
    assert capfd.readouterr().err == snapshot


class OnAnotherAccelerator(torch.Tensor):
    device = torch.device("mps")


@pytest.mark.parametrize(
    ("kind", "setting", "measured"),
    [(OnAnotherAccelerator, "", 12), (OnAnotherAccelerator, "off", 64), (torch.Tensor, "", 64)],
)
def test_an_accelerator_without_a_kernel_has_a_time_budget_by_default(
    rank, kind, setting, measured
):
    job = rank(TRACKER_TIME_BUDGET=setting)
    job.parameters = [torch.ones(2).as_subclass(kind)]
    job.train(64, seconds=1)
    assert len(job.measured) == measured
    reasons = [event.without_kernel for event in job.events("thinned")]
    assert reasons == ["there is none for mps"] * (measured < 64)


def axis(group, placement):
    return MeshAxis(name=placement, ranks=group, placement=placement)


WORLD, HOST, ACROSS = range(3)  # groups of 64, 8 and 8 ranks
REPLICATED, SHARDED = {"ddp": WORLD}, {"mesh": [axis(WORLD, "shard:0")]}
HYBRID = {"mesh": [axis(ACROSS, "replicate"), axis(HOST, "shard:0")]}


def long_job(rank, usual, last=(), **environment):
    job = rank(world_size=64, **environment)
    row = {"model": "Net", "name": "weight", "shape": [8], "dtype": "float32", "optimizer": 0}
    job._rows = [ParameterRow(**row | usual)] * 299 + [ParameterRow(**row | dict(last or usual))]
    placements = Placements({})
    for ranks in (range(64), range(8), range(0, 64, 8)):
        placements.group(ranks)
    job.probe.instrument(Budget).on_modules([], placements)
    return job


@pytest.mark.parametrize(
    ("layout", "strides", "norms_stride"),
    [(REPLICATED, [16, 32, 64], 1), (HYBRID, [16, 32, 64], 1), (SHARDED, [16, 32, 64, 128], 16)],
)
def test_a_long_run_is_thinned_further_as_its_length_doubles(rank, layout, strides, norms_stride):
    job = long_job(rank, layout)
    job.train(4200, seconds=1)
    assert job.measured == list(range(1, 4201))
    assert job.detailed[:514] == [*range(1, 513), 528, 544]
    changes = [(event.step, event.every, event.reason) for event in job.events("thinned")]
    assert changes == [(32 * every, every, "length") for every in strides]
    assert job.probe.instrument(Budget).norms_stride == norms_stride


@pytest.mark.parametrize(
    ("usual", "last", "environment"),
    [
        (SHARDED, {"mesh": [axis(WORLD, "replicate")]}, {}),
        (SHARDED, {"mesh": []}, {}),
        ({"ddp": ACROSS}, {}, {}),
        ({}, {}, {}),
        (REPLICATED, REPLICATED | {"tied": ["weight", "head.weight"]}, {}),
        (REPLICATED, REPLICATED | {"optimizer": None}, {}),
        (REPLICATED, {}, {SHARDS_NAMED: "1"}),
        (REPLICATED, {}, {"TRACKER_DISK_BUDGET": "off"}),
    ],
    ids=["tensor parallel", "plain", "pipeline", "by hand", "tied", "ZeRO", "--shards", "off"],
)
def test_a_long_run_stays_whole_where_one_digest_would_not_do(rank, usual, last, environment):
    job = long_job(rank, usual, last, **environment)
    job.train(600, seconds=1)
    assert job.detailed == list(range(1, 601))


def test_a_long_run_is_whole_for_a_while_after_its_parameters_change(rank):
    job = long_job(rank, REPLICATED)
    job.train(600, seconds=1)
    job._rows = list(job._rows)
    job.train(100, seconds=1)
    assert [n for n in job.detailed if n > 590] == [592, *range(601, 666), 672, 688]


def test_a_thinned_step_has_its_marks_only_if_a_gradient_has_changed_in_kind():
    steps = [[9, 256], [700, 3], [700, 0], [5, 0], [5, 1], [5, 2], [5, 258], [5, 512]]
    changes = MarkChanges()
    kept = [changes.packed(n, False, array("H", marks)) for n, marks in enumerate(steps, 1)]
    assert [n for n, packed in enumerate(kept, 1) if packed] == [1, 3, 5, 6, 7]
    assert changes.packed(9, True, array("H", [5, 512]))
