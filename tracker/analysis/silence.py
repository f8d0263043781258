"""Applies `--silence`, with which the user hides kinds of finding, or parameters."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from tracker.analysis.findings import Finding
from tracker.analysis.state import RunState


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_silenced(run: RunState, kind: str, parameter: str) -> bool:
    """Whether a rule names this parameter, by a pattern or by `kind:pattern`."""
    rules = run.settings.silence or ()
    return matches(parameter, (rule.removeprefix(f"{kind}:") for rule in rules))


def without_silenced(run: RunState, finding: Finding) -> Finding | None:
    """The finding without its silenced parameters; None if nothing is left of it."""
    rules = run.settings.silence
    if not rules:
        return finding
    left = tuple(name for name in finding.parameters if not is_silenced(run, finding.kind, name))
    if finding.kind in rules or (finding.parameters and not left):
        return None
    return replace(finding, parameters=left)
