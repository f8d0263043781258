"""The runs whose pages are timed. With `shrink`, there is that much less of everything."""

import io
import random
from typing import Any

from PIL import Image

from benchmarks.jobs.peer_stores import KEY_STEPS, SWEEP_STEPS, config_of
from benchmarks.simulation import Drift, SimulatedRun
from tracker.logs.folder import DataFolder
from tracker.monitor.monitor import Monitor
from tracker.runners.probe import events
from tracker.runners.probe.instruments.script import media_files

RUNS, KEYS, STEPS = 1_000, 5_000, 1_000_000
MODEL_STEPS, PARAMETERS, RANK_STEPS = 100_000, 3_000, 4_000
OUTPUT_STEPS, HUNG_RANKS, COMPARED_PARAMETERS = 25_000, 256, 300


def write(data: DataFolder, shrink: int = 1) -> None:
    def record(name: str, steps: int, every: int, ranks: int = 1, **shape: Any) -> SimulatedRun:
        """Per-parameter records are kept on one step in `every`."""
        run = SimulatedRun(data, ranks, name=name, ago=steps + 100, sketches=False, **shape)
        for step in range(1, steps + 1):
            run.step(detailed=step <= 8 or step % every == 0)
        run.finish()
        return run

    for number in range(RUNS // shrink):
        run = record(f"run{number}", SWEEP_STEPS, 1, parameters=2)
        run.folder.edit(events.UpdateEvent(project="sweep", config=config_of(number)))
    record("keys", KEY_STEPS, 1, parameters=2, keys=KEYS // shrink)
    record("long", STEPS // shrink, 1024, parameters=2)
    record("deep", MODEL_STEPS // shrink, 8, parameters=300)
    record("wide", 200, 1, parameters=PARAMETERS // shrink)
    steps = RANK_STEPS // shrink
    record("ranks", steps, 1, ranks=16, parameters=300, drift=Drift(5, steps * 9 // 10))
    _output(data, OUTPUT_STEPS // shrink)
    _hang(data, HUNG_RANKS // shrink)
    for name in ("reference", "candidate"):
        run = SimulatedRun(data, 2, COMPARED_PARAMETERS // shrink, name=name, ago=200)
        run.train(100)
        run.finish()


def _output(data: DataFolder, steps: int) -> None:
    """Four ranks print at each step and are sampled at each tenth. Each hundredth has images."""
    run = SimulatedRun(data, 4, parameters=2, name="output", ago=steps + 100, sketches=False)
    noise = random.Random(0)
    for step in range(1, steps + 1):
        run.step(detailed=step <= 8)
        for log in run.logs:
            line = f"step {step} | loss {noise.random():.4f} | 3e-4 | 41,000 tokens/s"
            run.write(log, events.ConsoleEvent(stream="stdout", train_step=step, lines=[line]))
            if step % 10 == 0:
                used = {"cpu_percent": 100 * noise.random(), "memory_bytes": 3e9 + step}
                used |= {"gpu.0.percent": 100 * noise.random(), "gpu.0.memory_bytes": 6e10}
                run.write(log, events.SystemEvent(values=used))
        for number in range(4 if step % 100 == 0 else 0):
            Image.frombytes("L", (64, 64), noise.randbytes(4096)).save(png := io.BytesIO(), "png")
            image = events.MediaEvent(step=step, key=f"sample{number}", kind="image")
            image.file = media_files.store(run.folder.path, png.getvalue(), "png")
            run.write(run.logs[0], image)
    run.finish()


def _hang(data: DataFolder, ranks: int) -> None:
    """All wait in an all-reduce that rank 5 never calls, until the job is killed."""
    run = SimulatedRun(data, ranks, parameters=2, name="hung", ago=10, sketches=False)
    run.train(10)
    place: dict[str, Any] = {"step": 11, "progress": 10}
    call = events.Collective(step=11, group="0", seq=11, op="all_reduce", site="train.py:40")
    for rank, log in enumerate(run.logs):
        waits = rank != 5
        frame = events.Frame(file="train.py", line=30 + 10 * waits, function="main", own=True)
        stall = events.StallEvent(**place, stack=[frame], reached={"0": 10 + waits})
        stall.pending, stall.blocked = [call] * waits, waits
        run.write(log, stall)
        for idle in (500, 502):
            run.write(log, events.HeartbeatEvent(**place, idle=idle, still=idle, cpu=0))
    Monitor(run.folder, run.supervisor).poll()
    run.write(run.supervisor, events.EndedEvent(code=137))
    for log in (*run.logs, run.supervisor):
        log.close()
