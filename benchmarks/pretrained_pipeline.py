"""Is a pipeline that loses pretrained weights caught? `python -m benchmarks.pretrained_pipeline`.

Needs transformers, and downloads microsoft/resnet-50.
"""

import sys
import tempfile
from pathlib import Path

import click

from benchmarks.workspace import TRACKER, environment, output, script, two_ranks
from tracker.compare import Verdict, compare_runs
from tracker.logs.folder import DataFolder
from tracker.render.comparison import report_text
from tracker.store import Store


@click.command()
@click.option("--keep", type=click.Path(path_type=Path), help="A data folder to keep the runs in.")
def main(keep: Path | None) -> None:
    """Exits 1 unless the right split matches and the wrong one diverges at step 0."""
    jobs = {"whole": [sys.executable, *script("resnet", "whole")]}
    jobs |= {split: two_ranks("resnet", split) for split in ("split", "rebuilt")}
    with tempfile.TemporaryDirectory() as scratch:
        data = DataFolder((keep or Path(scratch)).absolute())
        for name, job in jobs.items():
            output(
                [*TRACKER, "run", "--name", name, "--", *job], environment(data, HF_HUB_OFFLINE=0)
            )
        whole, *others = map(Store(data).resolve, jobs)
        split, rebuilt = (compare_runs(whole, other) for other in others)
    click.echo(f"{report_text(split)}\n\n{report_text(rebuilt)}")
    if split.verdict is not Verdict.MATCH or [found.step for found in rebuilt.findings] != [0]:
        raise click.ClickException("a verdict is wrong.")


if __name__ == "__main__":
    main()
