"""Hands one run's events to the detectors of its attempts, and builds its assessment."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tracker.analysis import phrases
from tracker.analysis.alerts import Alerts
from tracker.analysis.assessment import Assessment, Member, Status
from tracker.analysis.description import Description, DescriptionBuilder
from tracker.analysis.final_loss import final_loss, final_losses
from tracker.analysis.findings import Finding
from tracker.analysis.logged_metrics import LoggedMetrics
from tracker.analysis.processes import ProcessTable
from tracker.analysis.silence import without_silenced
from tracker.analysis.state import Process
from tracker.detectors.non_finite import logged_findings
from tracker.logs.metric_values import MetricValues
from tracker.logs.reader import DAMAGE
from tracker.monitor.attempt_analysis import WANTED_EVENTS, AttemptAnalysis, RankGroup
from tracker.monitor.outcome import outcome
from tracker.runners.probe import events
from tracker.runners.probe.events import Event

# The supervisor's reports that something has ended. They are applied only once the ranks' logs have
# been read to their ends, or their last steps would seem never to have happened.
_ENDINGS = (
    events.ReapedEvent,
    events.SignalEvent,
    events.KillEvent,
    events.FindingEvent,
    events.EndedEvent,
)
_MAX_SHARED = 10_000


class _Progress(NamedTuple):
    """What takes a look at every rank, and changes only with an event."""

    steps: int
    final_loss: float | None
    final_losses: dict[str, float]
    members: tuple[Member, ...]


class RunAnalysis:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._table = ProcessTable()
        self.state, self.processes = self._table.run, self._table.processes
        self._description = DescriptionBuilder(Description(name=run_id))
        self._attempts = {0: AttemptAnalysis(self.state.attempts[0])}
        # Events of drivers and the supervisor, for attempts that have yet to begin.
        # By type, so that heartbeats push out no warning.
        self._shared: dict[type[Event], deque[tuple[int, Process, Event]]] = defaultdict(
            lambda: deque(maxlen=_MAX_SHARED)
        )
        self._order = itertools.count()
        self._endings: list[tuple[Process, Event]] = []
        self._alerts = Alerts()
        self._logged: LoggedMetrics | None = LoggedMetrics()  # until the probe has seen a step
        self._progress: _Progress | None = None

    def see(self, log: str, new: Iterable[Event], heard_at: float) -> None:
        process = self.processes.get(log)
        for event in new:
            if event is DAMAGE:
                self._see_damage(process)
                continue
            if process is None:
                if not isinstance(event, events.ProcessEvent):  # damage took the first line
                    continue
                process = self._add_process(log, event)
            process.heard_at, process.last_time = heard_at, event.time
            if isinstance(event, events.GapEvent):
                self._see_damage(process)
            if process.role == "supervisor" and isinstance(event, _ENDINGS):
                self._endings.append((process, event))
            else:
                self._apply(process, event)

    def _see_damage(self, process: Process | None) -> None:
        if process is not None and process.rank is not None:
            self._attempts[process.attempt].damage.see(process.rank, process.last_step)

    def _add_process(self, log: str, event: events.ProcessEvent) -> Process:
        process = self._table.add(log, event)
        if process.rank is None:
            return process
        if process.attempt not in self._attempts:
            attempt = AttemptAnalysis(self.state.attempts[process.attempt])
            self._attempts = dict(sorted({**self._attempts, process.attempt: attempt}.items()))
            for writer, earlier in self._shared_so_far():
                attempt.see_event(writer, earlier)
        self._attempts[process.attempt].add_rank(process, self._shared_so_far())
        return process

    def _shared_so_far(self) -> Iterator[tuple[Process, Event]]:
        for _, writer, event in heapq.merge(*self._shared.values()):
            yield writer, event

    def _apply(self, process: Process, event: Event) -> None:
        self._progress = None
        if (step := self._table.see(process, event)) is not None:
            self._attempts[process.attempt].see_step(process, step)
            if step.number:
                self._logged = None
                self._alerts.see_step(process, step.event, self._job_step(process))
        elif isinstance(event, events.MetricsEvent):
            self._alerts.see_metrics(process, event)
            if self._logged:
                self._logged.see(process, event)
        elif isinstance(event, events.PackedMetricsEvent):
            logged = MetricValues.unpack(event)
            self._alerts.see_packed(process, logged)
            if self._logged:
                self._logged.see_packed(process, logged)
        elif isinstance(event, events.AlertEvent):
            self._alerts.see_alert(process, event)
        elif isinstance(event, events.UpdateEvent):
            # An import's events carry the times of their source.
            self._description.add(event, max(event.time, process.started), process.log)
            if event.settings is not None:
                self.state.settings = self._description.description.settings
                self._alerts.watch(self.state.settings.alerts or ())
        if type(event) not in WANTED_EVENTS:
            return
        if process.rank is not None:
            self._attempts[process.attempt].see_event(process, event)
            return
        self._shared[type(event)].append((next(self._order), process, event))
        for attempt in self._attempts.values():
            attempt.see_event(process, event)

    def advance(self) -> None:
        for attempt in self._attempts.values():
            attempt.advance()

    def is_ahead(self, log: str, steps: int) -> bool:
        """Whether more than `steps` of this log's steps wait for those of other ranks."""
        process = self.processes.get(log)
        if process is None or process.rank is None:
            return False
        group = self._attempts[process.attempt].groups[process.group]
        return group.alignment.backlog(process.rank) > steps

    @property
    def latest(self) -> AttemptAnalysis:
        return self._attempts[max(self._attempts)]

    @property
    def has_missed_steps(self) -> bool:
        """Whether steps came too late to be judged, so that the logs must be read again.

        Either a rank that seemed not to train has stepped, or a node shipped its logs late. More of
        the latter may come, so they count only once the run is over.
        """
        was_shipped = self.state.over and any(n.is_shipped for n in self.state.nodes.values())
        alignments = (group.alignment for group in self._groups())
        return any(one.is_outdated or (was_shipped and one.late) for one in alignments)

    def _groups(self) -> Iterator[RankGroup]:
        return (group for attempt in self._attempts.values() for group in attempt.groups.values())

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
        self._catch_up(now, torn, cut)
        findings, members = tuple(self._findings(now)), self._table.members()
        result = outcome(self.state, members, findings)
        trained = self.state.last_to_train
        last = self._attempts[trained.number] if result.status is Status.FINISHED else self.latest
        coverage = last.coverage()
        # Until the run is over, a torn line may be one that is being written.
        gaps = self._log_gaps(damaged_lines + (len(torn) if self.state.over else 0), cut)
        if self.state.over:
            gaps = itertools.chain(gaps, self._alerts.not_checked())
        description = self._description.description
        if description.started_at is None and self.processes:
            started_at = min(process.started for process in self.processes.values())
            description = replace(description, started_at=started_at)
        progress = self._progress = self._progress or self._measure_progress(members)
        layouts = [attempt.groups[0].layout for attempt in self._attempts.values()]
        logged = self._logged
        return Assessment(
            run_id=self.run_id,
            description=description,
            status=result.status,
            ended_at=result.ended_at,
            exit_code=result.exit_code,
            attempts=max(self._attempts) + 1,
            world_size=last.attempt.world_size,
            steps=progress.steps,
            updates=max((process.steps for process in last.attempt.ranks.values()), default=0),
            starts=tuple((n, one.attempt.job_step.start) for n, one in self._attempts.items()),
            final_loss=progress.final_loss,
            final_losses=progress.final_losses,
            loss_key=logged.loss_key if logged else None,
            layout=last.layout_name(),
            coverage=replace(coverage, not_checked=[*coverage.not_checked, *gaps]),
            findings=findings,
            alerts=tuple(self._alerts.raised),
            placements=tuple(row for layout in layouts for row in layout.placements()),
            wholes=tuple(row for layout in layouts for row in layout.wholes()),
            data_ranks=tuple(
                (n, one.data_ranks()) for n, one in zip(self._attempts, layouts, strict=True)
            ),
            compared=tuple(row for layout in layouts for row in layout.compared()),
            members=progress.members,
        )

    def _measure_progress(self, members: list[Process]) -> _Progress:
        ranks, logged = (
            [one for _, one in sorted(self.state.last_to_train.ranks.items())],
            self._logged,
        )
        takes_turns = any(process.count.takes_turns for process in ranks)
        by_model = final_losses(process.losses for process in ranks) if takes_turns else {}
        inference = {one for attempt in self.state.attempts.values() for one in attempt.inference}
        return _Progress(
            steps=logged.steps if logged else max(map(self._job_step, ranks), default=0),
            final_loss=logged.final_loss if logged else final_loss(p.losses for p in ranks),
            final_losses=by_model if len(by_model) > 1 else {},
            members=tuple(self._member(p, p in inference) for p in members if p.role != "import"),
        )

    def _catch_up(self, now: float, torn: Collection[str], cut: Collection[str]) -> None:
        """Applies what had to wait until every log had been read."""
        for log in cut:
            self._see_damage(self.processes.get(log))
        endings, self._endings = self._endings, []
        for process, event in endings:
            self._apply(process, event)
        self._table.refresh(now)
        for writer in map(self.processes.get, torn if self.state.over else ()):
            if writer and writer.exit_code == 0:  # so no kill tore it, and more is lost
                self._see_damage(writer)
        for group in self._groups():
            group.alignment.skip_idle_ranks(now)
        self.advance()

    def _findings(self, now: float) -> Iterator[Finding]:
        if self._logged:
            found = logged_findings(self._logged)
            yield from filter(None, (without_silenced(self.state, one) for one in found))
        # With no optimizer every crash seems to be in step 1, however far the script has logged.
        only_logs = self._logged is not None and self._logged.steps > 1
        for one in self._attempts.values():
            for finding in () if one.attempt.is_mixed else one.findings(now):
                is_undated = only_logs and finding.kind == "crash"
                yield replace(finding, step=None, job_step=None) if is_undated else finding

    def _log_gaps(self, damaged_lines: int, cut: Collection[str]) -> Iterator[str]:
        if damaged_lines:
            yield f"{phrases.count(damaged_lines, 'damaged line')} in the logs."
        if cut:
            writers = filter(None, map(self.processes.get, cut))
            steps = {p.rank: self._job_step(p) for p in writers if p.rank is not None}
            whose = f": {phrases.ranks(steps)} after step {min(steps.values())}" if steps else ""
            yield f"the end of {phrases.count(len(cut), 'log')}, which could not be written{whose}."

    def _job_step(self, process: Process) -> int:
        if self._logged and (logged := self._logged.reached(process)):
            return logged
        if process.rank is None:
            return 0
        return self.state.attempts[process.attempt].job_step.start + process.count.steps

    def _member(self, p: Process, is_inference: bool) -> Member:
        who = (p.log, p.attempt, p.rank, p.host, p.pid, p.device)
        return Member(*who, p.steps, p.exit_code, self._job_step(p), is_inference)
