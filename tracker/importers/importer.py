"""Imports sources one after another. One that is refused does not stop the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tracker.errors import UsageError
from tracker.importers.archives import import_archive
from tracker.importers.discovery import Source
from tracker.importers.source_run import ImportContext, Options, StepOutOfRange
from tracker.importers.transaction import ImportedRun, transaction
from tracker.importers.writer import write_run
from tracker.logs.folder import DataFolder


@dataclass(frozen=True)
class Outcome:
    runs: list[ImportedRun] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out or assumed
    refusals: list[str] = field(default_factory=list)


def import_sources(
    sources: Sequence[Source], data: DataFolder, options: Options, advance: Callable[[int], None]
) -> Outcome:
    """`advance` is told of bytes read, which add up to the sources' sizes."""
    outcome, unread = Outcome(), 0

    def advance_in_source(amount: int) -> None:
        nonlocal unread
        advance(min(amount, unread))
        unread = max(0, unread - amount)

    context = ImportContext(options, outcome.notes.append, advance_in_source)
    with transaction(data) as target:
        for source in sources:
            unread = source.size
            try:
                if source.runs is not None:
                    for run in source.runs(context):
                        outcome.runs.append(write_run(run, source.path, target, context))
                elif options.name or options.project or options.tags:
                    raise UsageError("an archive's runs keep their own names, projects and tags.")
                else:
                    outcome.runs.extend(import_archive(source.path, target, context))
            except UsageError as error:
                outcome.refusals.append(str(error))
            except StepOutOfRange:
                outcome.refusals.append(f"{source.path} has a step beyond 2^63.")
            except PermissionError as error:
                outcome.refusals.append(f"cannot open {error.filename}: {error.strerror}.")
            except MemoryError:
                outcome.refusals.append(f"{source.path} does not fit in memory. Split it.")
            advance(unread)
    return outcome
