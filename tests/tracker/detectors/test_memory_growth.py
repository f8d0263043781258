import math
from pathlib import Path

import pytest

from tests.support.ranks import of_kind
from tests.support.waiting import Scene, message
from tracker.runners.probe.events import Container, ExitEvent, MemoryEvent
from tracker.runners.probe.instruments.memory import free_host_bytes

JOBS = Path(__file__).with_name("jobs") / "leaks.py"
KIND = "memory_growth"
MIB = 1 << 20


@pytest.mark.parametrize(
    ("job", "memory", "step", "details"),
    [
        ("hooks_pile_up", "host", 61, 0),
        ("losses_are_kept", "host", 1, 2),
        ("workers_keep_every_sample", "workers", 1, 0),
    ],
)
def test_a_leak_is_dated_and_measured(record, job, memory, step, details):
    (found,) = record(JOBS, job).alarms
    assert (found.kind, found.evidence["memory"]) == (KIND, memory)
    assert found.step == pytest.approx(step, abs=10)
    assert found.evidence["bytes_per_step"] == pytest.approx(MIB, rel=0.3)
    assert len(found.evidence["details"]) == details


@pytest.mark.parametrize("job", ["cache_fills_and_file_is_mapped", "keeps_four_checkpoints"])
def test_what_levels_off_is_no_finding(record, job):
    assert of_kind(record(JOBS, job).assessment, KIND) == []


def test_the_list_that_grows_is_named(record):
    (found,) = record(JOBS, "outputs_are_kept").alarms
    assert (found.kind, found.evidence["details"]) == (KIND, ["`log.outputs` grows with it."])


@pytest.mark.parametrize(
    "job",
    [
        "deque_still_fills",
        "lists_with_a_capacity_still_fill",
        "array_still_fills",
        "dataset_still_caches",
    ],
)
def test_a_buffer_with_a_bound_is_no_leak_though_it_never_gets_full(record, job):
    run = record(JOBS, job)
    first, *_, last = run.events("memory")
    assert last.host - first.host > 80 * MIB
    assert [one for one in run.alarms if one.kind == KIND] == []


def test_checkpoints_that_are_all_kept_fill_the_disk(record, snapshot):
    (found,) = record(JOBS, "keeps_every_checkpoint").alarms
    assert (found.kind, found.step, found.evidence["saves_left"]) == (KIND, 2, 2)
    assert "near step 20." in found.summary
    assert found.advice == snapshot


def play(mib, steps=600, limit=20_000, ranks=1, ends=False, place="host", more=lambda step: {}):
    """`mib` gives each rank's use at a step. A step takes a second."""
    scene = Scene(ranks, steps=0)
    for step in range(1, steps + 1, 4):
        used = int(mib(step) * MIB)
        free = limit * MIB - used * (ranks if place == "host" else 1)
        scene.now += 4
        for rank in scene.ranks:
            fields = {place: used, f"{place}_free": free} | more(step)
            scene.tell(rank, MemoryEvent(step=step, **fields))
    for rank in scene.ranks if ends else ():
        scene.tell(rank, ExitEvent(code=0))
    return scene.found(KIND)


def leak(step):
    return 1000 + step


def test_growth_is_no_alarm_while_it_may_be_a_buffer_that_fills(snapshot):
    (found,) = play(leak)
    assert (found.is_alarm, found.step) == (False, 1)
    assert found.evidence["runs_out_at"] == pytest.approx(19_000, rel=0.05)
    assert message(found) == snapshot


@pytest.mark.parametrize(
    "reason", [{"ends": True}, {"limit": 1800}, {"more": lambda step: {"kept_losses": 8}}]
)
def test_it_is_one_at_the_end_or_near_the_limit_or_with_a_cause(reason):
    assert [one.is_alarm for one in play(leak, **reason)] == [True]


def test_ranks_share_their_hosts_memory_and_not_their_gpus(snapshot):
    (host,), (gpu,) = (play(leak, ranks=4, ends=True, place=one) for one in ("host", "device"))
    assert host.evidence["runs_out_at"] == pytest.approx(4000, rel=0.05)
    assert gpu.evidence["runs_out_at"] == pytest.approx(19_000, rel=0.05)
    assert message(gpu) == snapshot


@pytest.mark.parametrize(
    ("mib", "step"),
    [
        (lambda step: 1000 + max(0, step - 400), 400),
        (lambda step: 1000 + step + 150 * (step % 50 < 10), 1),  # a validation comes and goes
        (lambda step: 1000 + 60 * (step // 60), 1),  # something is kept from each epoch
        (lambda step: 1000 + 900 * (step > 8) + step / 2, 1),
    ],
    ids=["late", "peaks", "stairs", "warm-up"],
)
def test_uneven_growth_is_found(mib, step):
    (found,) = play(mib, ends=True)
    assert found.is_alarm and found.step == pytest.approx(step, abs=30)


@pytest.mark.parametrize(
    "mib",
    [
        lambda step: 1000 + min(step, 560),
        lambda step: 1000 + 800 * (1 - math.exp(-step / 200)),
        lambda step: 1000 + 500 * (step > 300) + 500 * (step > 590),
        lambda step: 1000 + step % 200,
        lambda step: 1000 + step / 50,
    ],
    ids=["buffer", "cache", "jumps", "emptied", "slow"],
)
def test_other_shapes_are_no_growth(mib):
    assert play(mib, ends=True) == []


@pytest.mark.parametrize(
    ("capacity", "on_gpu", "alarms"),
    [(5000, False, []), (50_000, False, [False]), (100, False, [True]), (5000, True, [True])],
    ids=["fits", "too large", "outgrown", "elsewhere"],
)
def test_a_bound_counts_if_it_holds_and_fits(capacity, on_gpu, alarms):
    def more(step):
        return {"containers": [Container("replay", step, step * MIB, capacity, on_gpu)]}

    assert [one.is_alarm for one in play(leak, ends=True, more=more)] == alarms


def test_workers_that_grow_within_one_epoch_may_cache_the_dataset():
    def more(step):
        return {"workers": leak(step) * MIB, "batch_number": step, "host": MIB}

    (found,) = play(leak, ends=True, more=more)
    assert (found.evidence["memory"], found.is_alarm) == ("workers", False)


def test_a_leak_that_would_take_weeks_is_too_slow_to_matter():
    assert play(leak, limit=2_000_000, ends=True) == []


def test_growth_that_goes_with_longer_sequences_is_no_alarm():
    (found,) = play(leak, ends=True, more=lambda step: {"batch_values": 100 + step})
    assert not found.is_alarm


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/outside/the/container",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_cgroups_limit_counts_without_its_page_cache(tmp_path, membership, folder, names):
    limit, usage, cache = names
    files = {
        "proc/meminfo": "MemTotal: 90 kB\nMemAvailable: 50 kB\n",
        "proc/self/cgroup": f"3:cpu:/\n{membership}\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{limit}": "9000\n",
        f"sys/fs/cgroup/{folder}/{usage}": "8000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 5000\n{cache} 3000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(str(tmp_path)) == 4000
    (tmp_path / "proc/self/cgroup").unlink()
    assert free_host_bytes(str(tmp_path)) == 50 * 1024
