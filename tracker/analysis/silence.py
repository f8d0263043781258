"""What the user has asked to hear nothing about."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from tracker.analysis.findings import Finding, Kind
from tracker.analysis.state import RunState

_KINDS = frozenset(Kind)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_silenced(run: RunState, kind: str, parameter: str) -> bool:
    """A rule is a kind, a pattern of parameter names, or `kind:pattern`."""
    rules = run.settings.silence
    if not rules:
        return False
    patterns = (rule.removeprefix(f"{kind}:") for rule in rules if rule not in _KINDS)
    return matches(parameter, patterns)


def audible(run: RunState, finding: Finding) -> Finding | None:
    """The finding without its silenced parameters; None if nothing is left of it."""
    rules = run.settings.silence
    if not rules:
        return finding
    left = tuple(name for name in finding.parameters if not is_silenced(run, finding.kind, name))
    if finding.kind in rules or (finding.parameters and not left):
        return None
    return replace(finding, parameters=left)
