"""`tracker compare`: does one run compute what another does?"""

import click

from tracker.compare.comparing import compare_named
from tracker.compare.report import report_text
from tracker.errors import UsageError
from tracker.render import terminal


@click.command("compare")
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
    help="The relative distance allowed between gradients on equal weights. Default: by dtype.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
@click.pass_context
def command(
    context: click.Context,
    reference: str,
    candidate: str,
    entries: tuple[str, ...],
    calibration: str | None,
    tolerance: float | None,
    as_json: bool,
) -> None:
    """Check that CANDIDATE computes what REFERENCE does, whatever their sharding.

    Exits 0 for match, 1 for diverged and 3 for inconclusive.
    """
    mapping = dict(map(_names, entries))
    comparison = compare_named(reference, candidate, mapping, calibration, tolerance)
    click.echo(terminal.json_text(comparison.to_json()) if as_json else report_text(comparison))
    context.exit(comparison.verdict.exit_code)


def _names(entry: str) -> tuple[str, str]:
    source, equals, target = entry.partition("=")
    if not equals:
        raise UsageError(f"--map takes CANDIDATE_NAME=REFERENCE_NAME, not {entry!r}.")
    return source.strip(), target.strip()
