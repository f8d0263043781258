"""Does each strategy match, and is a fault in it named? `python -m benchmarks.strategies`."""

import hashlib
import shutil
import tempfile
import time
import traceback
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import click
import pytest

from benchmarks.results import table_rows
from benchmarks.workspace import ROOT, Workspace
from tests.frameworks.comparison import ComparisonCase, Job, PlantedFault, Recorder
from tests.frameworks.comparisons import CASES
from tracker.compare import Comparison, Verdict
from tracker.logs.folder import RunFolder
from tracker.monitor import Monitor

HEADER = "| Framework | Strategy | Ranks | Correct run | Planted fault | Verdict | First finding |"
_NOT_RUN = "**could not run**"


class CachedRecorder(Recorder):
    """Keeps each run for the next time. With `again`, it replaces what was kept."""

    def __init__(self, workspace: Workspace, again: bool) -> None:
        super().__init__(workspace.scratch)
        self._workspace, self._again = workspace, again
        self._renewed: set[str] = set()

    def record(self, job: Job, *arguments: str) -> RunFolder:
        name = hashlib.sha256(repr((job, arguments)).encode()).hexdigest()[:16]
        if self._again and name not in self._renewed:
            shutil.rmtree(self._workspace.cache / name, ignore_errors=True)
            self._renewed.add(name)

        def keep(folder: Path) -> None:
            run = Recorder.record(self, job, *arguments)
            shutil.move(run.path, folder)

        (path,) = self._workspace.kept(name, keep).iterdir()
        return RunFolder(path)


@dataclass(frozen=True)
class Row:
    cells: tuple[str, ...]
    is_right: bool

    def __str__(self) -> str:
        return f"| {' | '.join(self.cells)} |"


def measure(recorder: Recorder, case: ComparisonCase) -> list[Row]:
    """A row for each of its faults."""
    ranks, correct, matches = "", _NOT_RUN, False
    if comparison := _compare(recorder, case):
        findings = Monitor(recorder.record(case.candidate)).poll().findings
        alarms = sorted({finding.kind for finding in findings if finding.is_alarm})
        matches = comparison.verdict is Verdict.MATCH and not alarms
        ranks, correct = str(comparison.candidate.world_size), _verdict(comparison, Verdict.MATCH)
        correct += "".join(f", **with the alarm `{kind}`**" for kind in alarms)
    start, rows = (case.framework, case.strategy, ranks, correct), []
    for fault in case.faults:
        # What stopped the correct run would stop these too, and perhaps as slowly.
        faulty = _compare(recorder, case, fault) if comparison else None
        verdict = _verdict(faulty, Verdict.DIVERGED) if faulty else _NOT_RUN
        cells = (fault.what or f"`{fault.name}`", verdict, _finding(faulty, fault))
        rows.append(Row((*start, *cells), matches and bool(faulty and fault.is_named_by(faulty))))
    return rows


def _compare(
    recorder: Recorder, case: ComparisonCase, fault: PlantedFault | None = None
) -> Comparison | None:
    try:
        return recorder.compare(case, fault)
    except (Exception, pytest.fail.Exception):  # the other rows are still worth their minutes
        traceback.print_exc()
        return None


def _verdict(comparison: Comparison, expected: Verdict) -> str:
    text = f"`{comparison.verdict}`" + (f" (`{comparison.reason}`)" if comparison.reason else "")
    return text if comparison.verdict is expected else f"**{text}**"


def _finding(comparison: Comparison | None, fault: PlantedFault) -> str:
    if not comparison or not comparison.findings:
        return ""
    first = comparison.findings[0]
    text = f"`{first.evidence['cause']}` at step {first.step}"
    if fault.parameter and first.parameters:
        text += f", in `{first.parameters[0]}`"
    return text if fault.is_named_by(comparison) else f"**{text}, which is not the fault**"


def rewrite(page: Path, case: ComparisonCase, rows: list[Row]) -> None:
    """Replace this case's rows. The other cases keep theirs, and rows of no case are dropped."""
    lines = page.read_text().splitlines()
    table: list[str] = []
    for listed in sorted(CASES, key=lambda one: one.framework != "PyTorch"):
        start = f"| {listed.framework} | {listed.strategy} |"
        table += map(str, rows) if listed == case else [r for r in lines if r.startswith(start)]
    lines[table_rows(lines, HEADER)] = table
    page.write_text("\n".join(lines) + "\n")


def _named(name: str) -> list[ComparisonCase]:
    """The case of that name, or else those of the frameworks whose names begin so."""
    cases = [case for case in CASES if case.name == name]
    cases = cases or [case for case in CASES if case.framework.lower().startswith(name.lower())]
    if not cases:
        known = ", ".join(case.name for case in CASES)
        raise click.UsageError(f"no framework or case is named {name}. The cases are {known}.")
    return cases


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / "build" / "benchmarks" / "strategies",
    help="Where recorded runs are kept. By default build/benchmarks/strategies.",
)
@click.option("--again", is_flag=True, help="Record anew, as after a change to the probe or a job.")
@click.option(
    "--page",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=ROOT / "docs" / "compare.md",
    help="The page whose table is updated. By default docs/compare.md.",
)
def main(names: tuple[str, ...], cache: Path, again: bool, page: Path) -> None:
    """Compare all cases, or NAMES: frameworks such as `deepspeed`, and cases such as `pytorch-ep`.

    Exits 1 unless every correct run is a match without an alarm, and every fault is named.
    """
    cases = [case for name in names for case in _named(name)] or CASES
    cache.mkdir(parents=True, exist_ok=True)
    wrong = []
    with (
        tempfile.TemporaryDirectory(dir=cache) as scratch,
        closing(CachedRecorder(Workspace(cache, Path(scratch)), again)) as recorder,
    ):
        for case in cases:
            began = time.monotonic()
            rows = measure(recorder, case)
            rewrite(page, case, rows)
            click.echo(f"{case.name} ({time.monotonic() - began:.0f} s)")
            click.echo("\n".join(f"  {row}" for row in rows))
            if not all(row.is_right for row in rows):
                wrong.append(case.name)
    if wrong:
        raise click.ClickException(f"these could not run, or were misjudged: {' '.join(wrong)}")


if __name__ == "__main__":
    main()
