"""A measured row, and its place in the table of docs/performance.md."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_HEADER = "| What | Measured | Beside | Target | Result |"
_MACHINE = "Measured on "


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    beside: str
    target: str
    met: bool

    def cells(self) -> list[str]:
        result = "met" if self.met else "**missed**"
        return [self.what, self.measured, self.beside, self.target, result]


def table_rows(lines: list[str], header: str) -> slice:
    """Where the rows of the Markdown table with this header are."""
    start = end = lines.index(header) + 2
    while end < len(lines) and lines[end].startswith("|"):
        end += 1
    return slice(start, end)


def rewrite(page: Path, rows: Iterable[Row], machine: str) -> None:
    """Replace these rows in the page's table, add those that it lacks, and keep the others."""
    lines = page.read_text().splitlines()
    span = table_rows(lines, _HEADER)
    table = {line.split("|")[1].strip(): line for line in lines[span]}
    table |= {row.what: f"| {' | '.join(row.cells())} |" for row in rows}
    lines[span] = table.values()
    lines = [f"{_MACHINE}{machine}." if line.startswith(_MACHINE) else line for line in lines]
    page.write_text("\n".join(lines) + "\n")
