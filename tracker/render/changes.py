"""What `tracker diff` and `tracker code` print, as text and as JSON."""

from collections.abc import Iterator
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.changes import Changes, File, Section, Setup, State, Value
from tracker.render import terminal

ABSENT = "(absent)"
_FILE_STATES = {
    State.CHANGED: "changed",
    State.ONLY_A: "only in A",
    State.ONLY_B: "only in B",
    State.UNKNOWN: "not compared",
    State.SAME: "the same",
}
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_MAX_NEW_LINES = 100
_MAX_COLUMN = 60  # a longer value would push the other run's off the screen


def file_state(file: File) -> str:
    why = f"{'' if file.has_text else 'left out: '}{file.note}"
    return _FILE_STATES[file.state] + (f" ({why})" if file.note else "")


def is_worth_showing(file: File) -> bool:
    """A long file that only one run has would bury the changes."""
    return file.state is State.CHANGED or (file.sides[0].text or "").count("\n") <= _MAX_NEW_LINES


def changes_text(changes: Changes, everything: bool) -> str:
    head = [f"A  {changes.a.label}", f"B  {changes.b.label}", *changes.remarks()]
    blocks = ["\n".join(map(_line, head))]
    for section in changes.sections.values():
        if not section.is_telling:
            continue
        shown = [item for item in section.items if everything or item.state is not State.SAME]
        if section is changes.code or section is changes.uncommitted:
            body = _files(shown, are_patches=section is changes.uncommitted, whole=everything)
        else:
            body = _values(shown)
        title = f"{click.style(section.title, bold=True)}: {section.summary}"
        blocks.append("\n  ".join([title, *filter(None, [section.missing]), *body]))
    return "\n\n".join(blocks)


def _line(text: str) -> str:
    return phrases.printable(text).replace("\n", "\\n")


def _values(values: list[Value]) -> Iterator[str]:
    rows = [(one.key, *(ABSENT if t is None else t for t in one.texts)) for one in values]
    if short := [row for row in rows if max(map(len, row[:2])) <= _MAX_COLUMN]:
        yield from terminal.aligned([("", "A", "B"), *short])
    for key, a, b in rows:
        if max(len(key), len(a)) > _MAX_COLUMN:
            yield from map(_line, (key, f"  A  {a}", f"  B  {b}"))


def _files(files: list[File], are_patches: bool, whole: bool) -> Iterator[str]:
    for file in files:
        yield f"{click.style(_line(file.key), bold=True)}: {_line(file_state(file))}"
        if are_patches and file.state is not State.SAME:
            for name, side in (("A", file.a), ("B", file.b)):
                if side and side.text:
                    yield f"  {name}, against its commit:"
                    yield from _hunks(side.text)
        elif whole or is_worth_showing(file):
            yield from _hunks(file.patch())
        elif file.has_text and not (file.a and file.b):
            yield "  It is long; --all shows it."


def hunk_lines(patch: str) -> list[str]:
    """Without the header, which only repeats the path."""
    hunks = patch.partition("\n@@ ")[2]
    return f"@@ {hunks}".removesuffix("\n").split("\n") if hunks else []


def _hunks(patch: str) -> Iterator[str]:
    for line in hunk_lines(patch):
        yield "  " + click.style(phrases.printable(line), fg=_COLOURS.get(line[:1]))


def changes_json(changes: Changes, everything: bool) -> str:
    def item(one: Value | File, section: Section[Any]) -> dict[str, Any]:
        if isinstance(one, Value):
            return vars(one)
        found = {"state": one.state, "a": one.a and one.a.path, "b": one.b and one.b.path}
        if section is changes.code:
            return found | {"note": one.note or None, "diff": one.patch() or None}
        diffs = {"diff_a": one.a and one.a.text, "diff_b": one.b and one.b.text}
        return found | {"note": one.note or None} | diffs

    sections = {
        name: {
            "not_compared": section.missing,
            "same": len(section.having(State.SAME)),
            "items": [
                item(one, section)
                for one in section.items
                if everything or one.state is not State.SAME
            ],
        }
        for name, section in changes.sections.items()
    }
    runs = {"a": _run(changes.a), "b": _run(changes.b), "remarks": changes.remarks()}
    return terminal.json_text(runs | sections)


def _run(setup: Setup) -> dict[str, Any]:
    return {"id": setup.run_id, "name": setup.name, "attempt": setup.attempt}


def file_rows(setup: Setup) -> list[tuple[str, str, str, str]]:
    """Each file's path, role, lines and note."""
    rows = []
    for file in setup.files.values():
        lines = "" if file.text is None else f"{len(file.text.splitlines()):,}"
        note = f"left out: {file.note}" if file.text is None and file.note else file.note
        rows.append((file.path, file.role, lines, note or ""))
    return rows


def setup_text(setup: Setup) -> str:
    changed = [
        (path, f"left out: {file.note}" if file.note else "")
        for path, file in (setup.uncommitted or {}).items()
    ]
    no_code = f"It recorded no code: {setup.why_no_code}."
    sections: dict[str, list[Any]] = {
        "Code": [("PATH", "ROLE", "LINES", ""), *file_rows(setup)] if setup.files else [(no_code,)],
        "Uncommitted changes": changed,
        "Launch": list(setup.launch.items()),
        "Environment": list(setup.environment.items()),
        "Packages": list(setup.versions.items()),
    }
    blocks = (
        "\n  ".join([click.style(title, bold=True), *terminal.aligned(rows)])
        for title, rows in sections.items()
        if rows
    )
    return "\n\n".join(["\n".join(map(_line, [setup.label, *setup.remarks()])), *blocks])


def setup_json(setup: Setup) -> str:
    changed = setup.uncommitted
    document = {
        "attempts": setup.attempts,
        "files": [vars(file) for file in setup.files.values()],
        "uncommitted": None
        if changed is None
        else [{"path": path, "diff": one.text, "note": one.note} for path, one in changed.items()],
        "packages": [package._asdict() for package in setup.packages],
        "environment": setup.environment,
        "launch": setup.launch,
    }
    return terminal.json_text(_run(setup) | document)
