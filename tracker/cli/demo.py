"""`tracker demo`."""

import click

from tracker.demo.scenarios import DEFAULT, SCENARIOS
from tracker.errors import UsageError
from tracker.render.terminal import table


@click.command()
@click.argument("name", default=DEFAULT)
@click.option("--list", "listing", is_flag=True, help="List the scenarios instead.")
def command(name: str, listing: bool) -> None:
    """Train a small transformer with a fault in it, and show the diagnosis.

    With no NAME, it trains under torchrun twice: once healthy, and once with a rank that drifts.
    Needs torch and scikit-learn, and downloads nothing.
    """
    if listing:
        rows = [(key, scenario.about, scenario.report) for key, scenario in SCENARIOS.items()]
        click.echo(table(["name", "what goes wrong", "as reported in"], rows))
        return
    if name not in SCENARIOS:
        raise UsageError(f"there is no scenario {name!r}; choose from {', '.join(SCENARIOS)}.")
    from tracker.demo.runner import run_scenario

    run_scenario(SCENARIOS[name])
    click.echo("\nTo see this in your browser: tracker dashboard")
    click.echo("For other faults:            tracker demo --list")
