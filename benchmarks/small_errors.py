"""Is a scale that is 1% off caught in bfloat16? `python -m benchmarks.small_errors`.

Batches are split in 3 or 7, whose inverses bfloat16 rounds the same way at every step.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.tolerances import Launch, forked_ranks
from benchmarks.workspace import script
from tracker.compare import Comparison, Verdict, compare_runs
from tracker.logs.folder import DataFolder
from tracker.render import terminal

FAULTS = ("all gradients", "loss", "one layer", "updates", "learning rate")


class Job(NamedTuple):
    model: str
    precision: str
    optimizer: str
    seed: int = 0
    repeats: bool = False  # one batch, so that rounding errs alike at every step
    splits: int = 1
    fault: str = ""


Pair = tuple[Job, Job]


def compare_jobs(pairs: Iterable[Pair], data: DataFolder, start: Launch) -> dict[Pair, Comparison]:
    pairs = list(pairs)
    folders = {job: data.new_run() for job in sorted({job for pair in pairs for job in pair})}
    plan = data.path / "plan.json"
    plan.write_text(json.dumps({str(run.path): job._asdict() for job, run in folders.items()}))
    start(script("micro_batches", plan), 0)
    return {(ours, theirs): compare_runs(folders[ours], folders[theirs]) for ours, theirs in pairs}


def _pairs(seeds: Iterable[int]) -> Iterator[Pair]:
    models, precisions = ("regression", "cnn", "words"), ("bf16 autocast", "bf16 weights")
    for settings in product(models, precisions, ("sgd", "adamw"), seeds, (False, True)):
        plain = Job(*settings)
        for splits in (3, 7):
            yield plain, plain._replace(splits=splits)
        if plain.precision == "bf16 autocast":
            yield plain._replace(precision="fp32"), plain._replace(splits=3)
        if not plain.repeats:
            yield from ((plain, plain._replace(splits=2, fault=fault)) for fault in FAULTS)


@click.command()
@click.option("--seed", "seeds", multiple=True, default=(0, 1))
@click.option("--keep", type=click.Path(path_type=Path), help="A data folder to keep the runs in.")
def main(seeds: tuple[int, ...], keep: Path | None) -> None:
    """Exits 1 if a correct run is said to diverge."""
    with tempfile.TemporaryDirectory() as scratch:
        data = DataFolder((keep or Path(scratch)).absolute())
        with forked_ranks(data) as launch:
            results = compare_jobs(_pairs(seeds), data, launch)
    verdicts = defaultdict(list)
    for (_, job), comparison in results.items():
        verdicts[job.precision, job.fault or "none"].append(comparison.verdict)
    rows = ([*key, *map(own.count, Verdict)] for key, own in sorted(verdicts.items()))
    click.echo(terminal.table(["precision", "1% too large", *Verdict], rows))
    correct = ((pair, found) for pair, found in results.items() if not pair[1].fault)
    if wrong := [f"{pair}: {found.summary}" for pair, found in correct if found.findings]:
        raise click.ClickException("\n".join(["these correct runs diverged:", *wrong]))


if __name__ == "__main__":
    main()
