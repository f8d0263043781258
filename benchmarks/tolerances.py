"""Do correct runs match, and how small an error is caught? `python -m benchmarks.tolerances`."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import click

from benchmarks.workspace import script
from tests.support.launcher import Launcher
from tracker.compare import Comparison, Quantity, Verdict, compare_runs
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.runners.reference.recipe import Recipe

RANKS = {"single": 0, "ddp": 2, "fsdp": 2, "tp": 2, "pp": 2, "tp-pp": 4}
RANKS |= dict.fromkeys(("row", "column", "row-ddp", "column-ddp"), 4)
_SIZES = {"fp32": (1e-4, 3e-4, 1e-3), "bf16": (0.01, 0.03, 0.1)}
_STRUCK = ("embed.tokens.weight", "blocks.0.up.weight", "blocks.1.down.bias", "norm.weight")
_PER_LAUNCH = 10  # each recipe leaves process groups behind, whose threads slow the ranks

Launch = Callable[[list[str], int], object]


def compare_recipes(
    recipes: Iterable[Recipe], data: DataFolder, start: Launch
) -> dict[Recipe, Comparison]:
    """Each recipe against the single process without a fault. `start` starts a job's ranks."""
    references = {
        recipe: replace(recipe, strategy="single", fault=None, where="", size=0)
        for recipe in recipes
    }
    folders = {recipe: data.new_run() for recipe in {*references, *references.values()}}
    for ranks in sorted({RANKS[recipe.strategy] for recipe in folders}):
        own = sorted((r for r in folders if RANKS[r.strategy] == ranks), key=_float32_first)
        for first in range(0, len(own), _PER_LAUNCH):
            plan, some = data.path / f"plan-{ranks}-{first}.json", own[first : first + _PER_LAUNCH]
            plan.write_text(json.dumps({str(folders[r].path): asdict(r) for r in some}))
            start(script("recipes", plan), ranks)
    return {r: compare_runs(folders[plain], folders[r]) for r, plain in references.items()}


def _float32_first(recipe: Recipe) -> tuple[bool, str]:
    """The probe remembers a lower precision that it has seen in a short run."""
    return recipe.precision != "fp32", repr(recipe)


@contextmanager
def forked_ranks(data: DataFolder) -> Iterator[Launch]:
    data.path.mkdir(parents=True, exist_ok=True)
    with closing(Launcher()) as launcher:
        yield lambda job, ranks: launcher.record(data, *job, ranks=ranks, probe=False)


def _correct(seeds: int, steps: int) -> Iterator[Recipe]:
    settings = product(list(RANKS)[1:], _SIZES, ("sgd", "adamw"), range(seeds))
    for strategy, precision, optimizer, seed in settings:
        yield Recipe(("vit", "gpt")[seed % 2], strategy, precision, optimizer, seed, steps)


def _faulty() -> Iterator[Recipe]:
    for precision, fault, where in product(_SIZES, ("gradient-scale", "gradient-noise"), _STRUCK):
        for size in _SIZES[precision]:
            yield Recipe("gpt", "tp", precision, steps=3, fault=fault, where=where, size=size)


def _correct_rows(results: dict[Recipe, Comparison]) -> Iterator[list[object]]:
    for precision, optimizer in product(_SIZES, ("sgd", "adamw")):
        own = [
            c for r, c in results.items() if (r.precision, r.optimizer) == (precision, optimizer)
        ]
        cells = [cell for comparison in own for cell in comparison.distances if cell.tolerance]
        first = (c.distance for c in cells if (c.quantity, c.step) == (Quantity.GRADIENTS, 1))
        nearest = max(cell.distance / (cell.tolerance or 1) for cell in cells)
        matched = sum(comparison.verdict is Verdict.MATCH for comparison in own)
        yield [
            precision,
            optimizer,
            f"{matched} of {len(own)}",
            f"{max(first):.1e}",
            f"{nearest:.0%}",
        ]


def _faulty_rows(results: dict[Recipe, Comparison]) -> Iterator[list[object]]:
    caught: dict[tuple[str, str | None, float], list[bool]] = {}
    for recipe, comparison in results.items():
        named = any(found.parameters == (recipe.where,) for found in comparison.findings)
        caught.setdefault((recipe.precision, recipe.fault, recipe.size), []).append(named)
    for (precision, fault, size), found in caught.items():
        yield [precision, fault, f"{size:.2%}", f"{sum(found)} of {len(found)}"]


@click.command()
@click.option("--seeds", default=5, help="The ViT trains on even seeds, the GPT on odd ones.")
@click.option("--steps", default=20)
@click.option("--keep", type=click.Path(path_type=Path), help="A data folder to keep the runs in.")
def main(seeds: int, steps: int, keep: Path | None) -> None:
    """Exits 1 unless every correct run is a match."""
    with tempfile.TemporaryDirectory() as scratch:
        data = DataFolder((keep or Path(scratch)).absolute())
        with forked_ranks(data) as launch:
            results = compare_recipes([*_correct(seeds, steps), *_faulty()], data, launch)
    correct = {recipe: found for recipe, found in results.items() if not recipe.fault}
    faulty = {recipe: found for recipe, found in results.items() if recipe.fault}
    header = [
        "precision",
        "optimizer",
        "matches",
        "furthest at step 1",
        "of the tolerance, at most",
    ]
    click.echo(terminal.table(header, _correct_rows(correct)))
    header = ["precision", "fault", "size", "caught, and the parameter named"]
    click.echo(f"\n{terminal.table(header, _faulty_rows(faulty))}")
    if wrong := [f"{r}: {c.summary}" for r, c in correct.items() if c.verdict is not Verdict.MATCH]:
        raise click.ClickException("\n".join(["these are no match:", *wrong]))


if __name__ == "__main__":
    main()
