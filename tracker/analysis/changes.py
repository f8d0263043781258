"""What a run was started with, and how that differs between two runs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Any, Generic, TypeVar

from tracker.analysis import phrases
from tracker.analysis.majority import group_by
from tracker.runners.probe.events import Package, SourceFile
from tracker.runners.probe.instruments.code.files import OTHERS
from tracker.runners.probe.masking import MASK
from tracker.runners.process.patches import unified

_ROLES = ("script", "notebook", "config")  # in the order of showing; modules follow
_ABSENT: Any = object()


@dataclass(frozen=True)
class Setup:
    """Of one attempt of a run. What is empty was not recorded."""

    run_id: str
    name: str
    attempt: int
    attempts: list[int]  # those that recorded anything
    other_code: list[int]  # those of them whose files differ from this one's
    is_imported: bool
    config: dict[str, Any]  # flat
    launch: dict[str, str]  # the command, the commit and the like
    files: dict[str, SourceFile]
    uncommitted: dict[str, SourceFile] | None  # empty for a clean working tree
    packages: list[Package]
    environment: dict[str, str]

    @property
    def label(self) -> str:
        attempt = f", attempt {self.attempt}" if self.attempt or len(self.attempts) > 1 else ""
        return f"{self.name} ({self.run_id}{attempt})"

    @property
    def versions(self) -> dict[str, str]:
        return {
            name: f"{version} from {source}" if source else version
            for name, version, source in self.packages
        }

    @property
    def why_no_code(self) -> str:
        if self.is_imported:
            return "it was imported"
        if self.environment:
            return "it ran no file of its own, or TRACKER_OFF=code or save_code=False was set"
        return "it has not begun to train or log, is from an older tracker, or had that turned off"

    def remarks(self) -> Iterator[str]:
        if rest := self.files.get(OTHERS):
            yield f"{self.label} recorded only some of its files: {rest.note}."
        if others := self.other_code:
            which = f"attempt{'s' * (len(others) > 1)} {phrases.spans(others)}"
            yield f"{self.label} was also started with other code, in {which}."


def file_order(file: SourceFile) -> tuple[int, str]:
    return (_ROLES.index(file.role) if file.role in _ROLES else len(_ROLES)), file.path


class State(StrEnum):
    CHANGED = "changed"
    ONLY_A = "only_a"
    ONLY_B = "only_b"
    UNKNOWN = "unknown"  # masked, or left out
    SAME = "same"


@dataclass(frozen=True)
class Value:
    key: str
    state: State
    a: Any
    b: Any

    @property
    def texts(self) -> tuple[str | None, str | None]:
        """None where a run lacks it. A string is quoted where it could pass for the other value."""
        a, b = self.a, self.b
        if type(a) is type(b) is str and a.strip() != b.strip() and a.strip() and b.strip():
            return a, b
        is_plain = self.state is not State.CHANGED
        first, second = (
            one
            if is_plain and one and isinstance(one, str)
            else json.dumps(one, ensure_ascii=False)
            for one in (a, b)
        )
        return (
            None if self.state is State.ONLY_B else first,
            None if self.state is State.ONLY_A else second,
        )


@dataclass(frozen=True)
class File:
    state: State
    a: SourceFile | None
    b: SourceFile | None

    @property
    def sides(self) -> list[SourceFile]:
        return [side for side in (self.a, self.b) if side]

    @property
    def key(self) -> str:
        return " → ".join(dict.fromkeys(side.path for side in self.sides))

    @property
    def note(self) -> str:
        notes = {"A": self.a and self.a.note, "B": self.b and self.b.note}
        if len({side.note for side in self.sides}) == 1:
            return self.sides[0].note or ""
        return "; ".join(f"in {side} {note}" for side, note in notes.items() if note)

    @property
    def has_text(self) -> bool:
        return all(side.text is not None for side in self.sides)

    @property
    def texts(self) -> tuple[str | None, str | None]:
        return self.a.text if self.a else None, self.b.text if self.b else None

    def patch(self) -> str:
        return unified(self.sides[-1].path, *self.texts) if self.has_text else ""


Item = TypeVar("Item", Value, File)


@dataclass(frozen=True)
class Section(Generic[Item]):
    title: str
    items: list[Item] = field(default_factory=list)  # the differences first
    missing: str | None = None  # why the runs cannot be compared in this

    def having(self, *states: State) -> list[Item]:
        return [item for item in self.items if item.state in states]

    @property
    def differences(self) -> list[Item]:
        return self.having(State.CHANGED, State.ONLY_A, State.ONLY_B)

    @property
    def is_telling(self) -> bool:
        return bool(self.items or self.missing)

    @property
    def is_same(self) -> bool:
        return bool(self.items) and len(self.having(State.SAME)) == len(self.items)

    @property
    def headline(self) -> str:
        return "the same" if self.is_same else self.summary.partition(", ")[0]

    @property
    def summary(self) -> str:
        if self.missing:
            return "not compared"
        counts = {
            "differ" + "s" * (len(self.differences) == 1): self.differences,
            "unknown": self.having(State.UNKNOWN),
            "the same": self.having(State.SAME),
        }
        return ", ".join(f"{len(of):,} {word}" for word, of in counts.items() if of) or "none"


class Changes:
    """From run A to run B."""

    def __init__(self, a: Setup, b: Setup) -> None:
        self.a, self.b = a, b
        self.config = Section("Config", _values(a.config, b.config))
        self.code = self._code()
        self.uncommitted = self._uncommitted()
        self.packages = self._recorded("Packages", a.versions, b.versions)
        self.environment = self._recorded("Environment", a.environment, b.environment)
        self.launch = Section("Launch", _values(a.launch, b.launch))

    @property
    def sections(self) -> dict[str, Section[Any]]:
        names = ("config", "code", "uncommitted", "packages", "environment", "launch")
        return {name: getattr(self, name) for name in names}

    def remarks(self) -> list[str]:
        found = [] if self.a.run_id == self.b.run_id else [*self.a.remarks(), *self.b.remarks()]
        a, b = (run.launch.get("commit", "")[:12] for run in (self.a, self.b))
        if a and b and a != b:
            found.append(f"The commits differ: `git diff {a} {b}` also shows unrecorded files.")
        return found

    def _code(self) -> Section[File]:
        sides = {"A": self.a, "B": self.b}
        lacking = [
            f"{side} recorded no code: {run.why_no_code}."
            for side, run in sides.items()
            if not run.files
        ]
        if lacking:
            return Section("Code", missing=" ".join(lacking))
        a, b = self.a.files, self.b.files
        # A run that recorded only some of its files may well have had the other's.
        pairs = [
            (ours, theirs)
            for ours, theirs in _paired(a, b)
            if (ours or OTHERS not in a) and (theirs or OTHERS not in b)
        ]
        return Section("Code", [file for file in _files(pairs) if file.key != OTHERS])

    def _uncommitted(self) -> Section[File]:
        """Of the files whose whole text `code` does not compare."""
        a, b, title = self.a.uncommitted, self.b.uncommitted, "Also uncommitted"
        if a is None or b is None:
            missing = f"{_who(a is None, b is None)} recorded no git diff."
            return Section(title, missing=missing if a or b else None)
        compared = {
            side.path for file in self.code.items if file.a and file.b for side in file.sides
        }
        paths = sorted((a.keys() | b.keys()) - compared)
        return Section(title, _files([(a.get(path), b.get(path)) for path in paths]))

    def _recorded(self, title: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> Section[Value]:
        if a and b:
            return Section(title, _values(a, b))
        return Section(title, missing=f"{_who(not a, not b)} recorded no {title.lower()}.")


def _who(a: bool, b: bool) -> str:
    return " and ".join(side for side, lacks in (("A", a), ("B", b)) if lacks)


def _values(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Value]:
    def state(first: Any, second: Any) -> State:
        if first is _ABSENT or second is _ABSENT:
            return State.ONLY_B if first is _ABSENT else State.ONLY_A
        if first != second or isinstance(first, bool) != isinstance(second, bool):
            return State.CHANGED
        return State.UNKNOWN if first == MASK else State.SAME

    values = (
        Value(key, state(a.get(key, _ABSENT), b.get(key, _ABSENT)), a.get(key), b.get(key))
        for key in {**a, **b}
    )
    return sorted(values, key=lambda value: list(State).index(value.state))


_Pair = tuple[SourceFile | None, SourceFile | None]


def _paired(a: Mapping[str, SourceFile], b: Mapping[str, SourceFile]) -> list[_Pair]:
    """By path; then a file that has moved; then one script with another, and likewise configs."""
    left, right = dict(a), dict(b)
    pairs: list[_Pair] = [(left.pop(path), right.pop(path)) for path in a if path in b]
    for key in (_file_name, _role):
        ours, theirs = (group_by(side.values(), key) for side in (left, right))
        for shared in filter(None, ours.keys() & theirs.keys()):
            if len(ours[shared]) == len(theirs[shared]) == 1:
                pairs.append((left.pop(ours[shared][0].path), right.pop(theirs[shared][0].path)))
    return [
        *pairs,
        *((one, None) for one in left.values()),
        *((None, one) for one in right.values()),
    ]


def _file_name(file: SourceFile) -> str:
    return PurePosixPath(file.path).name.removesuffix("__init__.py")


def _role(file: SourceFile) -> str:
    return file.role + PurePosixPath(file.path).suffix if file.role in _ROLES else ""


def _files(pairs: list[_Pair]) -> list[File]:
    def state(a: SourceFile | None, b: SourceFile | None) -> State:
        if a is None or b is None:
            return State.ONLY_B if a is None else State.ONLY_A
        if a.text is None or b.text is None:
            return State.UNKNOWN
        if a.text != b.text:
            return State.CHANGED
        return State.UNKNOWN if a.note or b.note else State.SAME

    files = (File(state(a, b), a, b) for a, b in pairs)
    return sorted(files, key=lambda one: (list(State).index(one.state), file_order(one.sides[0])))
