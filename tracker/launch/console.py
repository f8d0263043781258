"""What `tracker run` says on stderr, between the job's own lines."""

import contextlib
import time
from collections.abc import Callable, Sequence

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding, Severity
from tracker.launch.notifications import AlertNews
from tracker.render import terminal

_PREFIX = "tracker: "


class Console:
    def __init__(
        self,
        quiet: bool = False,
        write: Callable[[str], None] | None = None,
        since: float | None = None,
    ) -> None:
        """`since` is when this launch of the job began, by default now."""
        self._quiet, self._write = quiet, write or _write
        self.since = since or time.time()
        self._alerts = AlertNews(self.since)
        self._states: dict[tuple[str, str], tuple[Severity, bool, bool]] = {}
        self._shown: dict[tuple[str, str], str] = {}
        self._last_shown: list[tuple[str, str]] = []

    def warn(self, message: str) -> None:
        self._write(phrases.printable(message))

    def show_news(self, run: Assessment, is_one_of_several: bool = False) -> None:
        """Each finding once, and again if its severity changes, it resolves or gets its detail."""
        self._show_alerts(run, is_one_of_several)
        for finding in () if self._quiet else run.findings:
            key = run.run_id, finding.id
            state = finding.severity, finding.resolved, finding.awaits_detail
            if self._states.get(key) != state and not (finding.superseded and key in self._states):
                self._states[key] = state
                self._shown[key] = terminal.finding_text(finding, run.members)
                self._last_shown = [key]
                self._write(_run_prefix(run) * is_one_of_several + self._shown[key])

    def show_elsewhere(self, run_id: str, shares_folder: bool) -> None:
        shared = f"This node's part has ended; `tracker show {run_id}` has the whole run."
        apart = f"Other nodes have the rest of the run; `tracker sync {run_id}` brings it here."
        if not self._quiet:
            self._write(shared if shares_folder else apart)

    def show_ending(
        self,
        run: Assessment,
        findings: Sequence[Finding],
        is_buried: bool = False,
        is_one_of_several: bool = False,
    ) -> None:
        """The findings, cause first, and the summary. One still on screen is only named."""
        if self._quiet:
            return
        self._show_alerts(run, is_one_of_several)
        keys = [(run.run_id, finding.id) for finding in findings]
        is_on_screen = is_one_of_several or (keys == self._last_shown and not is_buried)
        for key, finding in zip(keys, findings, strict=True):
            text = terminal.finding_text(finding, run.members)
            if is_on_screen and self._shown.get(key) == text:
                text = text.partition("\n")[0] + " (shown above)"
            self._write(_run_prefix(run) * is_one_of_several + text)
        self._write(terminal.summary_text(run))

    def _show_alerts(self, run: Assessment, is_one_of_several: bool) -> None:
        for alert in () if self._quiet else self._alerts.of(run):
            self._last_shown = []
            self._write(_run_prefix(run) * is_one_of_several + terminal.alert_text(alert))


def _run_prefix(run: Assessment) -> str:
    return phrases.printable(f"In {run.description.name} ({run.run_id}): ")


def _write(text: str) -> None:
    # A closed terminal or pipe is no reason to leave the job alone.
    with contextlib.suppress(OSError, ValueError):
        click.echo(_PREFIX + text, err=True)
