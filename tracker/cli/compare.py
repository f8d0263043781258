"""The commands that hold one run to another: compare and fingerprint."""

from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.render import terminal


@click.command()
@click.argument("reference")
@click.argument("candidate")
@click.option(
    "--map",
    "entries",
    multiple=True,
    metavar="[RANK:]NAME=NAME",
    help="Pair a parameter or module of the candidate with one of the reference. May be repeated.",
)
@click.option(
    "--calibration",
    metavar="RUN",
    help="A second correct run; its distance from the reference widens the tolerance.",
)
@click.option(
    "--tolerance",
    type=float,
    help="How far gradients may differ, as a fraction of their norm. Default: by dtype.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def compare(
    reference: str,
    candidate: str,
    entries: tuple[str, ...],
    calibration: str | None,
    tolerance: float | None,
    as_json: bool,
) -> None:
    """Check that CANDIDATE computes what REFERENCE does, whatever their sharding.

    Each is a run, or a file from `tracker fingerprint`. Exits 0 for match, 1 for diverged and 3
    for inconclusive.
    """
    from tracker.compare import compare_named
    from tracker.render.comparison import report_text

    mapping = {}
    for entry in entries:
        source, equals, target = entry.partition("=")
        if not equals:
            raise UsageError(f"--map takes CANDIDATE_NAME=REFERENCE_NAME, not {entry!r}.")
        mapping[source.strip()] = target.strip()
    comparison = compare_named(reference, candidate, mapping, calibration, tolerance)
    click.echo(terminal.json_text(comparison.to_json()) if as_json else report_text(comparison))
    raise SystemExit(comparison.verdict.exit_code)


@click.command()
@click.argument("reference", metavar="RUN")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. Default: RUN's id, with .fingerprint.",
)
@click.option("--force", is_flag=True, help="Replace a file that exists.")
def fingerprint(reference: str, output: Path | None, force: bool) -> None:
    """Write a small file that stands in for RUN in `tracker compare`, to keep in a repository."""
    from tracker.compare.fingerprint.file import SUFFIX, fingerprint_of
    from tracker.exporters.destination import staging_folder
    from tracker.store import Store

    run = Store(DataFolder.from_environment()).resolve(reference)
    output = output or Path(run.id + SUFFIX)
    with staging_folder([output], force) as folder:
        size = (folder / output.name).write_bytes(fingerprint_of(run))
    click.echo(phrases.printable(f"Wrote {output} ({size / 1000:,.0f} kB)."))
