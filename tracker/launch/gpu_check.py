"""Gives the GPU check the detectors' word on its runs, which no supervisor has watched."""

from pathlib import Path

from tracker.analysis.findings import Finding
from tracker.logs.folder import RunFolder
from tracker.logs.reader import all_events
from tracker.monitor.analysis import Analysis


def alarms(run: Path) -> list[Finding]:
    """As they were at the end of the logs: a hang is found only while its ranks seem alive."""
    analysis = Analysis(run.name)
    for log in RunFolder(run).logs():
        events = (e | {"host": "elsewhere"} if "host" in e else e for e in all_events(log))
        analysis.see(log.name, events, 0.0)
    return [finding for finding in analysis.assess(0.0).findings if finding.is_alarm]
