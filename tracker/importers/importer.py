"""Imports sources one after another. One that is refused does not stop the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tracker.errors import UsageError
from tracker.importers.records import Imported, Options, Reading
from tracker.importers.sources import Source
from tracker.importers.staging import Staging, staging
from tracker.importers.unpacking import import_archive
from tracker.importers.writer import write_run
from tracker.logs.folder import DataFolder


@dataclass(frozen=True)
class Outcome:
    runs: list[Imported] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out or assumed
    refusals: list[str] = field(default_factory=list)


def import_sources(
    sources: Sequence[Source],
    data: DataFolder,
    options: Options,
    advance: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """`advance` is told of bytes read, which add up to the sources' sizes."""
    outcome = Outcome()
    with staging(data) as stage:
        for source in sources:
            progress = _Progress(source.size, advance)
            reading = Reading(options, outcome.notes.append, progress.advance)
            try:
                outcome.runs.extend(_import(source, stage, reading))
            except UsageError as error:
                outcome.refusals.append(str(error))
            except PermissionError as error:
                outcome.refusals.append(f"cannot open {error.filename}: {error.strerror}.")
            except MemoryError:
                outcome.refusals.append(f"{source.path} does not fit in memory. Split it.")
            progress.advance(source.size)
    return outcome


def _import(source: Source, stage: Staging, reading: Reading) -> Iterator[Imported]:
    if source.runs is not None:
        for run in source.runs(reading):
            yield write_run(run, source.path, stage, reading)
        return
    options = reading.options
    if options.name or options.project or options.tags:
        raise UsageError("an archive's runs keep their own names, projects and tags.")
    yield from import_archive(source.path, stage, reading)


@dataclass
class _Progress:
    left: int
    report: Callable[[int], None]

    def advance(self, amount: int) -> None:
        amount = min(amount, self.left)
        self.left -= amount
        self.report(amount)
