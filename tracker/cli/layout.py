"""`tracker layout`."""

from dataclasses import asdict

import click

from tracker.analysis import phrases
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import Store


@click.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def command(run: str, as_json: bool) -> None:
    """Show how RUN is laid out over its ranks, and why each parameter is a copy or a shard."""
    store = Store(DataFolder.from_environment())
    assessment = store.assessment(store.resolve(run).id)
    # A job may be started once more and take no step.
    last = max((row.attempt for row in assessment.placements), default=0)
    placements = [row for row in assessment.placements if row.attempt == last]
    if as_json:
        facts = {"layout": assessment.layout, "coverage": asdict(assessment.coverage)}
        click.echo(terminal.json_text(facts | {"parameters": list(map(vars, placements))}))
        return
    click.echo(f"Layout: {phrases.printable(assessment.layout)}")
    if placements:
        rows = [(p.model, p.parameter, p.role, _groups(p.groups), p.reason) for p in placements]
        click.echo(terminal.table(("MODEL", "PARAMETER", "ROLE", "EQUAL ON RANKS", "WHY"), rows))
    click.echo("\n".join(terminal.coverage_lines(assessment)))


def _groups(groups: list[list[int]]) -> str:
    return phrases.listed([f"[{phrases.spans(ranks, 4)}]" for ranks in groups], 4)
