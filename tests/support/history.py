"""A small history of runs with rows in every view, and all that a store holds."""

from tests.support.writing import WrittenRun
from tracker.runners.probe.events import (
    AlertEvent,
    Collective,
    CollectivesEvent,
    ConsoleEvent,
    DiffEvent,
    EnvironmentEvent,
    FileEvent,
    LoadedEvent,
    MediaEvent,
    MetricsEvent,
    Package,
    SavedEvent,
    SavedTensor,
    SourceFile,
    SourcesEvent,
    SystemEvent,
)

NAN = float("nan")


def log_of_every_kind(run):
    """What a script and its supervisor record besides steps."""
    step = run.steps
    for rank, log in enumerate(run.ranks):
        values = {"accuracy": step / 8, "tokens": 100 + rank}
        log.write(MetricsEvent(step=10 * step, train_step=step, source="tracker", values=values))
        log.write(
            MediaEvent(step=10 * step, train_step=step, key="sample", kind="text", text="héllo")
        )
        lines = ["UserWarning: slow", f"rank {rank}"]
        log.write(ConsoleEvent(stream="stderr", train_step=step, lines=lines))
        entry = Collective(step=step, group="0", seq=step, op="all_reduce")
        log.write(CollectivesEvent(entries=[entry]))
        memory = {"memory_bytes": (rank + 1) << 30}
        run.supervisor.write(SystemEvent(pid=5_000_000 + rank, values=memory))
    run.ranks[0].write(SavedEvent(path="/out/last.pt", step=step, bytes=4096))
    tensor = SavedTensor("weight", [1], "float32", "0a")
    run.ranks[0].write(LoadedEvent(path="/out/last.pt", step=step, tensors=[tensor]))
    table = {"kind": "table", "columns": ["prompt", "reward"], "rows": [["2+2", 0.5]]}
    source = SourceFile(path="train.py", role="script", digest="0a", text="print()\n")
    for event in (
        MediaEvent(step=10 * step + 1, train_step=step, key="answers", **table),
        FileEvent(name="notes.txt", file="media/0a.bin", bytes=4),
        AlertEvent(step=step, title=f"step {step}", text="reached"),
        SourcesEvent(files=[source]),
        DiffEvent(commit="0b", files=[SourceFile(path="train.py", text="+print()\n")]),
        EnvironmentEvent(values={"python": "3.11"}, packages=[Package("torch", "2.6", None)]),
    ):
        run.ranks[0].write(event)
    return run


def write_history(data):
    """Oldest first. The ids are the names."""

    def start(name, ranks=2, **config):
        return WrittenRun(data, name, ranks, run_id=name, project="digits", config=config)

    log_of_every_kind(log_of_every_kind(start("short", lr=0.1, seed=1).step(2)).step(2)).end()
    start("long", lr=0.1, seed=2).step(8, seconds=2.0).end()
    scaled = start("scaled", lr=0.5).step(1, overflow=False, scale=8.0)
    scaled.step(1, loss=NAN, overflow=True, scale=8.0).step(1, overflow=False, scale=4.0).end()
    start("drifted", ranks=3, lr=0.2).step(2).step(3, drifted=[2]).end()


def contents(store):
    """Each view's rows as text, in which NaN equals itself."""
    return {view.name: sorted(map(repr, store.rows(f"FROM {view.name}"))) for view in store.views()}


def synced(store):
    store.sync()
    return store
