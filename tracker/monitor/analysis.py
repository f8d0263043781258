"""Hands one run's events to the detectors of its attempts, and gathers what they conclude."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import msgspec

from tracker.analysis import phrases, silence
from tracker.analysis.assessment import Assessment, Member, Status
from tracker.analysis.description import Chronicle
from tracker.analysis.final_loss import final_loss, final_losses
from tracker.analysis.processes import ProcessTable
from tracker.analysis.state import Attempt, Process
from tracker.detectors.logged import Logged
from tracker.logs.reader import DAMAGE
from tracker.monitor.inspection import WANTED, Group, Inspection
from tracker.monitor.outcome import outcome
from tracker.runners.probe.events import (
    EndedEvent,
    Event,
    FindingEvent,
    GapEvent,
    KillEvent,
    MetricsEvent,
    ProcessEvent,
    ReapedEvent,
    RunSettings,
    SignalEvent,
    UpdateEvent,
)

# The supervisor's word that something has ended. It counts only once the ranks' logs have been
# read to their ends, or their last steps would seem never to have happened.
_ENDINGS = (ReapedEvent, SignalEvent, KillEvent, FindingEvent, EndedEvent)
_MOST_SHARED = 10_000


class Analysis:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._table = ProcessTable()
        self.state, self.processes = self._table.run, self._table.processes
        self._chronicle = Chronicle(run_id)
        self._inspections = {0: Inspection(self.state.attempts[0])}
        # Events of drivers and the supervisor, for attempts that have yet to begin.
        # By type, so that heartbeats push out no warning.
        self._shared: dict[str, deque[tuple[int, Process, Event]]] = defaultdict(
            lambda: deque(maxlen=_MOST_SHARED)
        )
        self._order = itertools.count()
        self._endings: list[tuple[Process, Event]] = []
        self._logged: Logged | None = Logged()  # until the probe has seen a step

    def see(self, log: str, events: Iterable[Event], heard_at: float) -> None:
        process = self.processes.get(log)
        for event in events:
            if event is DAMAGE:
                self._see_damage(process)
                continue
            if process is None:
                if not isinstance(
                    event, ProcessEvent
                ):  # damage took the line that says who wrote it
                    continue
                process = self._join(log, event)
            process.heard_at, process.last_time = heard_at, event.time
            if isinstance(event, GapEvent):
                self._see_damage(process)
            if process.role == "supervisor" and isinstance(event, _ENDINGS):
                self._endings.append((process, event))
            else:
                self._apply(process, event)

    def _see_damage(self, process: Process | None) -> None:
        if process is not None and process.rank is not None:
            self._inspections[process.attempt].damage.see(process)

    def is_ahead(self, log: str, steps: int) -> bool:
        """Whether more than `steps` of this log's steps wait for those of other ranks."""
        process = self.processes.get(log)
        if process is None or process.rank is None:
            return False
        group = self._inspections[process.attempt].groups[process.group]
        return group.alignment.backlog(process.rank) > steps

    @property
    def latest(self) -> Inspection:
        """That of the last attempt."""
        return self._inspections[max(self._inspections)]

    @property
    def has_missed_steps(self) -> bool:
        """Whether steps were shipped so late that the other ranks' had been judged without them."""
        is_shipped = any(node.is_shipped for node in self.state.nodes.values())
        return is_shipped and any(group.alignment.late for group in self._groups())

    @property
    def is_outdated(self) -> bool:
        """Whether a rank that seemed not to train has stepped, too late to be judged."""
        return any(group.alignment.is_outdated for group in self._groups())

    def _groups(self) -> list[Group]:
        inspections = sorted(self._inspections.items())
        return [group for _, one in inspections for _, group in sorted(one.groups.items())]

    def advance(self) -> None:
        for inspection in self._inspections.values():
            inspection.advance()

    def assess(
        self,
        now: float,
        damaged_lines: int = 0,
        torn: Collection[str] = (),
        cut: Collection[str] = (),
    ) -> Assessment:
        """Call it once every log has been read to its end.

        `torn` logs end inside a line, and `cut` ones could not be written any further.
        """
        for log in cut:
            self._see_damage(self.processes.get(log))
        endings, self._endings = self._endings, []
        for process, event in endings:
            self._apply(process, event)
        self._table.review(now)
        if self.state.over:  # until then, a torn line may be one that is being written
            damaged_lines += len(torn)
            for writer in map(self.processes.get, torn):
                if writer and writer.exit_code == 0:  # so no kill tore it, and more is lost
                    self._see_damage(writer)
        for group in self._groups():
            group.alignment.pass_over_idle(now)
        self.advance()
        inspections = [inspection for _, inspection in sorted(self._inspections.items())]
        judged = (one for one in inspections if not one.attempt.is_mixed)
        findings = tuple(found for one in judged for found in one.findings(now))
        if self._logged:
            heard = (silence.audible(self.state, found) for found in self._logged.findings())
            findings = (*filter(None, heard), *findings)
        members, last = self._members(), inspections[-1]
        result = outcome(self.state, members, findings)
        if result.status is Status.FINISHED:
            last = self._inspections[self.state.last_to_train.number]
        coverage = last.coverage()
        if damaged_lines:
            gap = f"{phrases.count(damaged_lines, 'damaged line')} in the logs."
            coverage = replace(coverage, not_checked=[*coverage.not_checked, gap])
        if cut:
            writers = filter(None, map(self.processes.get, cut))
            gap = _cut_short(len(cut), list(map(self._member, writers)))
            coverage = replace(coverage, not_checked=[*coverage.not_checked, gap])
        description = self._chronicle.description
        if description.started_at is None and self.processes:
            started_at = min(process.started for process in self.processes.values())
            description = replace(description, started_at=started_at)
        trained, layouts = self.state.last_to_train, [one.groups[0].layout for one in inspections]
        run = Assessment(
            run_id=self.run_id,
            description=description,
            status=result.status,
            ended_at=result.ended_at,
            exit_code=result.exit_code,
            attempts=max(self._inspections) + 1,
            world_size=last.attempt.world_size,
            steps=max((self._job_step(p) for p in trained.ranks.values()), default=0),
            updates=max((process.steps for process in last.attempt.ranks.values()), default=0),
            starts=tuple((one.attempt.number, one.attempt.job_step.start) for one in inspections),
            final_loss=final_loss(p.losses for _, p in sorted(trained.ranks.items())),
            final_losses=_by_model(trained),
            layout=last.layout_name(),
            coverage=coverage,
            findings=findings,
            placements=tuple(row for layout in layouts for row in layout.placements()),
            compared=tuple(row for layout in layouts for row in layout.compared()),
            members=tuple(self._member(process) for process in members if process.role != "import"),
        )
        if (logged := self._logged) is None:
            return run
        loss, key = logged.final_loss, logged.loss_key
        return replace(run, steps=logged.steps, final_loss=loss, loss_key=key)

    def _job_step(self, process: Process) -> int:
        if self._logged and (logged := self._logged.reached(process)):
            return logged
        if process.rank is None:
            return 0
        return self.state.attempts[process.attempt].job_step.start + process.count.steps

    def _member(self, p: Process) -> Member:
        who = (p.log, p.attempt, p.rank, p.host, p.pid, p.device)
        return Member(*who, p.steps, p.exit_code, self._job_step(p))

    def _join(self, log: str, event: ProcessEvent) -> Process:
        process = self._table.join(log, event)
        if process.rank is None:
            return process
        if process.attempt not in self._inspections:
            inspection = Inspection(self.state.attempts[process.attempt])
            self._inspections[process.attempt] = inspection
            for writer, earlier in self._shared_so_far():
                inspection.see_event(writer, earlier)
        self._inspections[process.attempt].admit(process, self._shared_so_far())
        return process

    def _shared_so_far(self) -> Iterator[tuple[Process, Event]]:
        for _, writer, event in heapq.merge(*self._shared.values()):
            yield writer, event

    def _apply(self, process: Process, event: Event) -> None:
        kind = event.TYPE
        if (step := self._table.see(process, event)) is not None:
            self._inspections[process.attempt].see_step(process, step)
            if step.number:
                self._logged = None
        elif isinstance(event, MetricsEvent) and self._logged:
            self._logged.see(process, event)
        elif isinstance(event, UpdateEvent):
            # An import's events carry the times of their source.
            self._chronicle.add(event, max(event.time, process.started), process.log)
            if event.settings is not None:
                settings = self._chronicle.description.settings
                self.state.settings = msgspec.convert(settings, RunSettings, strict=False)
        if kind not in WANTED:
            return
        if process.rank is not None:
            self._inspections[process.attempt].see_event(process, event)
            return
        self._shared[kind].append((next(self._order), process, event))
        for inspection in self._inspections.values():
            inspection.see_event(process, event)

    def _members(self) -> list[Process]:
        members = [
            process
            for log, process in self.processes.items()
            if process.role != "supervisor"
            and (process.rank is not None or log not in self._table.handed_over)
        ]
        return sorted(members, key=lambda p: (p.attempt, -1 if p.rank is None else p.rank, p.log))


def _cut_short(logs: int, writers: list[Member]) -> str:
    steps = {member.rank: member.job_step for member in writers if member.rank is not None}
    whose = f": {phrases.ranks(steps)} after step {min(steps.values())}" if steps else ""
    return f"the end of {phrases.count(logs, 'log')}, which could not be written{whose}."


def _by_model(attempt: Attempt) -> dict[str, float]:
    ranks = [process for _, process in sorted(attempt.ranks.items())]
    if not any(process.count.takes_turns for process in ranks):
        return {}
    losses = final_losses(process.losses for process in ranks)
    return losses if len(losses) > 1 else {}
