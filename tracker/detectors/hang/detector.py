"""Decides when a pause is a hang: at once for a deadlock, and otherwise after a time limit."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.rank_state import SILENT_S, STEPS_AFTER_TIMEOUT, RankState, RankStates
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.wait_graph import WaitGraph
from tracker.detectors.base import Detector
from tracker.detectors.hang.explanation import HANG, explain
from tracker.runners.probe.events import Event, FindingEvent
from tracker.runners.probe.instruments.heartbeat import BEAT_S

MAX_HANGS = 20
FIRST_UPLOAD_S = 120.0  # the wait for the first logs of a node whose ranks are missing

# The default limit is the longest of these three.
MIN_LIMIT_S = 60.0
USUAL_STEPS = 10
LONGEST_STEPS = 3
# And it is longer where:
JOINING_S = 90.0  # a rank has not joined, so it has no log to show that it is working
NO_WAITERS_FACTOR = 3  # no rank is kept waiting
COMPUTING_FACTOR = 10  # a rank keeps a core busy on one line

_EMPTY_LOOP = re.compile(r"(while [\w .]+: *)?(pass|continue)? *(#.*)?")


class Hang(Detector):
    """It rests on silence, so once the run is over only what the supervisor recorded counts."""

    KINDS = (HANG,)
    WHOLE_ATTEMPT = True
    EVENTS = (*RankStates.EVENTS, FindingEvent)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.states = RankStates(attempt)
        self._usual_step = self._longest_step = 0.0  # seconds
        self._recorded: dict[str, Finding] = {}
        self._seen: dict[str, Finding] = {}
        self._asked_at: float | None = None
        self._woke_at: float | None = None
        self._late_hosts: list[str] = []

    def see_event(self, process: Process, event: Event) -> None:
        if not isinstance(event, FindingEvent):
            self.states.see(process, event)
            return
        finding = Finding.from_json(event.finding)
        if finding.kind == HANG.name and finding.attempt == self.attempt.number:
            self._recorded[finding.key] = replace(finding, caused_by=None)

    def see_step(self, step: AlignedStep) -> None:
        seconds = max(one.event.seconds or 0 for one in step.ranks.values())
        self._usual_step += (seconds - self._usual_step) / 8
        self._longest_step = max(self._longest_step, seconds)

    def findings(self, now: float) -> Iterable[Finding]:
        self.states.add_missing()
        self._late_hosts = []
        if self.attempt.kill:
            return list(self._recorded.values())
        if self.attempt.run.over:
            return [self._updated(hang) for hang in self._recorded.values()]
        hangs = {key: self._updated(hang) for key, hang in (self._recorded | self._seen).items()}
        self._seen = dict(list(hangs.items())[-MAX_HANGS:])
        if (hang := self._detect(now)) is not None:
            earlier = next((old for old in hangs.values() if not old.resolved), None)
            if earlier is None or not self._is_breaking_up(earlier, now):
                hang = replace(hang, key=earlier.key if earlier else str(hang.step))
                self._seen[hang.key] = hangs[hang.key] = hang
        return list(hangs.values())

    def not_checked(self) -> Iterator[str]:
        if mute := [rank for rank, state in self.states.items() if not state.reports_progress]:
            yield f"Hangs, because the progress of {phrases.ranks(mute)} could not be followed."
        if self._late_hosts:
            yield f"Hangs, while the logs of {phrases.listed(self._late_hosts)} are late."

    def _detect(self, now: float) -> Finding | None:
        alive = self.states.alive()
        live = list(alive.values())
        if not self._can_trust_silence(live, now):
            return None
        timeout = self.attempt.run.settings.hang_timeout
        idle = min(state.idle(now) for state in live)
        overdue = idle >= (self._default_limit if timeout is None else max(timeout, BEAT_S))
        confirmed = [state.stall_is_confirmed for state in live]
        if not (overdue or any(confirmed)) or self._awaits_a_node(idle):
            return None
        graph = WaitGraph(self.states, now)
        if stuck := graph.deadlocked:
            # The ranks that a deadlock holds up come to a halt a moment apart.
            idle = min(self.states[rank].idle(now) for rank in stuck)
            if idle < SILENT_S and not all(confirmed):
                return None
        elif not overdue or (timeout is None and self._is_excused(idle, graph)):
            return None
        hang, held_up = explain(graph, idle), sorted(stuck or graph.waits or alive)
        hang.evidence["progress"] = {str(rank): _progress(self.states[rank]) for rank in held_up}
        return hang

    def _can_trust_silence(self, live: list[RankState], now: float) -> bool:
        if all(state.process.node.has_vanished for state in live) or self.attempt.is_superseded:
            return False
        self._late_hosts = sorted({s.process.host for s in live if s.process.node.is_late(now)})
        if self._late_hosts:
            return False
        if now - self.attempt.run.unwritable_at < SILENT_S and any(s.silence(now) for s in live):
            return False
        return not self._was_suspended(live, now) and all(s.reports_progress for s in live)

    def _was_suspended(self, live: list[RankState], now: float) -> bool:
        """After Ctrl-Z or a laptop's sleep, the ranks get a moment to write again."""
        asked_at, self._asked_at = self._asked_at, now
        if not all(state.silence(now) for state in live):
            self._woke_at = None
        elif self._woke_at is None and asked_at is not None and now - asked_at > SILENT_S:
            self._woke_at = now
        return self._woke_at is not None and now - self._woke_at < SILENT_S

    def _awaits_a_node(self, idle: float) -> bool:
        """Ranks without a log may be at work on a node whose first upload has yet to come."""
        attempt = self.attempt
        nodes = [node for node in attempt.nodes if node.is_shipped]
        if not nodes or len(attempt.ranks) >= attempt.world_size:
            return False
        if any(node.is_cut_off for node in nodes):
            return True
        is_complete = 0 < max(node.expected for node in nodes) <= len(nodes)
        return idle < FIRST_UPLOAD_S and not (is_complete and all(n.has_ranks for n in nodes))

    @property
    def _default_limit(self) -> float:
        return max(MIN_LIMIT_S, USUAL_STEPS * self._usual_step, LONGEST_STEPS * self._longest_step)

    def _is_excused(self, idle: float, graph: WaitGraph) -> bool:
        """The default limit, unlike `--hang-timeout`, makes room for a rank that is working."""
        states, now = self.states, graph.now
        awaited = {rank for waits in graph.waits.values() for rank in waits[0].absent}
        limit = self._default_limit * (1 if graph.waits else NO_WAITERS_FACTOR)
        if not awaited <= states.keys():
            limit = max(limit, JOINING_S)
        servers = (one for one in self.attempt.inference if one.rank is None)
        if idle < limit or (not awaited and any(one.quiet(now) < limit for one in servers)):
            return True
        if any(states[rank].silence(now) >= limit for rank in awaited & states.keys()):
            return False
        # A OneFlow rank that reads a tensor, with no call unanswered, may wait for its own work.
        firsts = {rank: waits[0] for rank, waits in graph.waits.items()}
        waiting = {rank for rank, wait in firsts.items() if wait.awaited or wait.call.seq != 0}
        alive = states.alive()
        if not awaited and any(_is_busy_in_gloo(alive[rank]) for rank in alive.keys() & waiting):
            return True
        return any(_worked_lately(alive[rank], limit, now) for rank in alive.keys() - waiting)

    def _is_breaking_up(self, hang: Finding, now: float) -> bool:
        """Ranks that are being ended, or fall silent as they wait, leave a hang as it was."""
        waiting = {rank for wait in hang.evidence.get("waits", ()) for rank in wait["waiting"]}
        is_ending = any(s.failed or s.timed_out or s.process.ended for s in self.states.values())
        return is_ending or any(self.states[r].silence(now) for r in waiting & self.states.keys())

    def _updated(self, hang: Finding) -> Finding:
        """Resolved, if a rank that it held up has moved on. A timeout does not count as that."""
        was_signalled = any(node.signals for node in self.attempt.nodes)
        timed_out = any(state.timed_out for state in self.states.values())
        for name, progress in hang.evidence.get("progress", {}).items():
            if (state := self.states.get(int(name))) is None:
                continue
            has_gone_on = state.process.steps >= (hang.step or 0) + STEPS_AFTER_TIMEOUT
            if has_gone_on or not (state.failed or timed_out):
                finished = state.process.exit_code == 0 and not was_signalled
                if finished or _progress(state) > progress:
                    return replace(hang, resolved=True, severity=Severity.WARNING)
        return hang


def _progress(state: RankState) -> int:
    return state.progress + state.process.steps


def _is_busy_in_gloo(state: RankState) -> bool:
    """As it is while it moves a large tensor."""
    on_gloo = not state.gpu_is_behind and not any(call.backend for call in state.stall.pending)
    return on_gloo and state.uses_cpu


def _worked_lately(state: RankState, limit: float, now: float) -> bool:
    if silence := state.silence(now):
        return state.inactive + silence < limit
    line = state.stall.stack[-1].code if state.stall.stack else None
    spins = state.gpu_is_behind or (line and _EMPTY_LOOP.fullmatch(line))
    return state.inactive < limit * (COMPUTING_FACTOR if state.uses_cpu and not spins else 1)
