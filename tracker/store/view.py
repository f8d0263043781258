"""How a public view is described: once, for SQL, the docs and the dashboard."""

from dataclasses import dataclass

from tracker.store.connection import literal


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    description: str
    expression: str = ""  # unless it is the source's column of the same name


@dataclass(frozen=True)
class View:
    name: str
    description: str
    source: str  # all that follows FROM
    columns: tuple[Column, ...]

    def definition(self) -> str:
        selected = ", ".join(
            f'{column.expression or _quoted(column)} AS "{column.name}"' for column in self.columns
        )
        return (
            f'CREATE OR REPLACE VIEW "{self.name}" AS SELECT {selected} FROM {self.source};\n'
            f'COMMENT ON VIEW "{self.name}" IS {literal(self.description)};\n'
        )


def _quoted(column: Column) -> str:
    return f'"{column.name}"'
