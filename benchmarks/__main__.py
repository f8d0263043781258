"""Runs the benchmarks: all of them, or those named."""

import importlib.metadata
import os
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks import (
    browsing,
    checksums,
    endurance,
    growth,
    importing,
    keeping_up,
    live_commands,
    pages,
    scalars,
    storage,
    training,
    whole_job,
)
from benchmarks.results import Row, rewrite
from benchmarks.workspace import ROOT, Workspace

BENCHMARKS: dict[str, Callable[[Workspace], list[Row]]] = {
    "distilgpt2": whole_job.distilgpt2,
    "small": training.small,
    "start": training.start_and_end,
    "memory": training.memory,
    "checksum": checksums.checksum,
    "sketch": checksums.sketch,
    "wide": checksums.wide,
    "log": scalars.log,
    "endurance": endurance.endurance,
    "ranks": keeping_up.many_ranks,
    "keys": keeping_up.many_keys,
    "scaling": keeping_up.scaling,
    "late": keeping_up.late_pass,
    "latency": training.latency,
    "disk": storage.disk,
    "store": storage.store,
    "live": live_commands.beside_a_live_run,
    "browse": browsing.browse,
    "growth": growth.growth,
    "pages": pages.pages,
    "csv": importing.csv,
    "tensorboard": importing.tensorboard,
}


def machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})"
    torch = importlib.metadata.version("torch")
    return f"{cores} with Python {platform.python_version()} and torch {torch}"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option(
    "--cache",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / "build" / "benchmarks",
    help="Where the peers and the large data sets are kept. By default build/benchmarks.",
)
@click.option("--write/--no-write", default=True, help="Whether to update docs/performance.md.")
def main(names: tuple[str, ...], cache: Path, write: bool) -> None:
    """Measure what tracker costs. Exits 1 if a benchmark could not run; a miss is a result."""
    cache.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names or BENCHMARKS:
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as scratch:
                rows = BENCHMARKS[name](Workspace(cache, Path(scratch)))
        except Exception:  # the other benchmarks are still worth their minutes
            traceback.print_exc()
            failed.append(name)
            continue
        click.echo(f"{name} ({time.monotonic() - began:.0f} s)")
        for row in rows:
            click.echo("  " + "\n    ".join(filter(None, row.cells())))
        if write:
            rewrite(ROOT / "docs" / "performance.md", rows, machine())
    if failed:
        raise click.ClickException(f"these could not run: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
