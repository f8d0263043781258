"""Writes the events into docs/log-format.md: `python -m docs.generate_log_format`."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from tracker.runners.probe import events

PAGE = Path(__file__).with_name("log-format.md")
MARK = "<!-- The rest is generated from runners/probe/events.py by docs/generate_log_format.py. -->"

_SOURCE = Path(events.__file__).read_text()
_LINES = _SOURCE.splitlines()


def page() -> str:
    classes = [node for node in ast.parse(_SOURCE).body if isinstance(node, ast.ClassDef)]
    parts = {number: line for number, line in enumerate(_LINES) if line.startswith("## ")}
    parts |= {node.lineno: _section(node) for node in classes if node.name != "Event"}
    introduction = PAGE.read_text().partition(MARK)[0]
    return introduction + "\n\n".join([MARK, *(parts[line] for line in sorted(parts))]) + "\n"


def _section(node: ast.ClassDef) -> str:
    declared = getattr(events, node.name)
    title = f"`{declared.TYPE}`" if hasattr(declared, "TYPE") else node.name
    blocks = [f"### {title}", ast.get_docstring(node) or ""]
    if issubclass(declared, tuple):
        blocks[1] += " An array of these values, in this order."
    if rows := list(_rows(node)):
        blocks.append("\n".join(["| Field | Type | Meaning |", "|---|---|---|", *rows]))
    return "\n\n".join(blocks)


def _rows(node: ast.ClassDef) -> Iterator[str]:
    for field in node.body:
        if isinstance(field, ast.AnnAssign):
            name = f"`{ast.unparse(field.target)}`"
            name = name if field.value else f"**{name}**"
            yield f"| {name} | {_type(field.annotation)} | {_comment(field.lineno - 1)} |"


def _type(annotation: ast.expr) -> str:
    text = ast.unparse(annotation).removesuffix(" | None").replace("Sequence", "list")
    text = text.replace(" | ", " or ").replace("[", r"\[").replace("]", r"\]")
    return re.sub(r"\b[A-Z]\w+", lambda name: _link(name[0]), text)


def _link(name: str) -> str:
    return name.lower() if name in ("Any", "None") else f"[{name}](#{name.lower()})"


def _comment(index: int) -> str:
    """That at the end of this line, with the lines of comment right above it."""
    first = index
    while _LINES[first - 1].lstrip().startswith("#"):
        first -= 1
    return " ".join(line.partition("# ")[2] for line in _LINES[first : index + 1]).strip()


if __name__ == "__main__":
    PAGE.write_text(page())
