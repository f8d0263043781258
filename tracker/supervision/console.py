"""What `tracker run` says on stderr, between the job's own lines."""

import contextlib

import click

from tracker import phrases, terminal
from tracker.assessment import Assessment
from tracker.findings import Severity

_PREFIX = "tracker: "


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._states: dict[str, tuple[Severity, bool]] = {}
        self._last_shown: list[str] = []

    def warn(self, message: str) -> None:
        _write(phrases.printable(message))

    def show_news(self, run: Assessment) -> None:
        """Each finding once, and again if its severity changes or it resolves."""
        for finding in run.findings:
            state = (finding.severity, finding.resolved)
            if not self._quiet and self._states.get(finding.id) != state:
                self._states[finding.id] = state
                self._last_shown = [terminal.finding_text(finding, run.members)]
                _write(self._last_shown[0])

    def show_elsewhere(self, run_id: str, shares_folder: bool) -> None:
        if self._quiet:
            return
        if shares_folder:
            _write(f"This node's part has ended; `tracker show {run_id}` has the whole run.")
        else:
            _write(f"Other nodes have the rest of the run; `tracker sync {run_id}` brings it here.")

    def show_ending(self, run: Assessment, buried: bool) -> None:
        """The findings, cause first, and the summary. What was shown last is only recalled."""
        if self._quiet:
            return
        story = [terminal.finding_text(finding, run.members) for finding in run.findings]
        is_repeat = story == self._last_shown and not buried
        for text in story:
            _write(text.partition("\n")[0] + " (shown above)" if is_repeat else text)
        _write(terminal.summary_text(run))


def _write(text: str) -> None:
    # A closed terminal or pipe is no reason to leave the job alone.
    with contextlib.suppress(OSError, ValueError):
        click.echo(_PREFIX + text, err=True)
