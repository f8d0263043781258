"""A job that has stopped making progress."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.waits import standing
from tracker.detectors.waits.chains import Chains
from tracker.detectors.waits.explanation import explain
from tracker.detectors.waits.limits import Limit
from tracker.detectors.waits.standing import SILENT_S, STEPS_AFTER_TIMEOUT, Standings
from tracker.runners.probe.events import Event

MOST_HANGS = 20
UNDELIVERED_S = 120.0  # for the first word of a node whose ranks are missing


class Hang(Detector):
    """It rests on silence, so once the run is over only what the supervisor recorded counts."""

    EVENTS = (*standing.EVENTS, "finding")

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.standings = Standings(attempt)
        self._limit = Limit()
        self._recorded: dict[str, Finding] = {}
        self._seen: dict[str, Finding] = {}
        self._asked_at: float | None = None
        self._woke_at: float | None = None
        self._late_hosts: list[str] = []

    def see_event(self, process: Process, event: Event) -> None:
        if event["type"] != "finding":
            self.standings.see(process, event)
            return
        finding = Finding.from_json(event["finding"])
        if finding.kind is Kind.HANG and finding.attempt == self.attempt.number:
            self._recorded[finding.key] = replace(finding, caused_by=None)

    def see_step(self, step: AlignedStep) -> None:
        self._limit.see_step(max(one.event.get("seconds", 0) for one in step.ranks.values()))

    def findings(self, now: float) -> Iterable[Finding]:
        run = self.attempt.run
        self.standings.complete()
        self._late_hosts = []
        if self.attempt.kill:
            return list(self._recorded.values())
        if run.over:
            return [self._settled(hang) for hang in self._recorded.values()]
        hangs = {key: self._settled(hang) for key, hang in (self._recorded | self._seen).items()}
        self._seen = dict(list(hangs.items())[-MOST_HANGS:])
        if (hang := self._detect(now)) is not None:
            earlier = next((old for old in hangs.values() if not old.resolved), None)
            if earlier is None or not self._is_blurred(earlier, now):
                hang = replace(hang, key=earlier.key if earlier else str(hang.step))
                self._seen[hang.key] = hangs[hang.key] = hang
        return list(hangs.values())

    def not_checked(self) -> Iterator[str]:
        if mute := [rank for rank, one in self.standings.items() if not one.has_pulse]:
            yield f"Hangs, because the progress of {phrases.ranks(mute)} could not be followed."
        if self._late_hosts:
            yield f"Hangs, while the logs of {phrases.listed(self._late_hosts)} are late."

    def _detect(self, now: float) -> Finding | None:
        run, standings = self.attempt.run, self.standings
        live = [one for one in standings.values() if not one.process.ended]
        if all(one.process.node.has_vanished for one in live) or self.attempt.is_superseded:
            return None
        if late := {one.process.host for one in live if one.process.node.is_late(now)}:
            self._late_hosts = sorted(late)
            return None
        if now - run.unwritable_at < SILENT_S and any(one.silence(now) for one in live):
            return None
        if self._was_suspended(now, live) or not all(one.has_pulse for one in live):
            return None
        explicit = run.settings.get("hang_timeout")
        idle = min(one.idle(now) for one in live)
        overdue = idle >= self._limit.shortest(explicit)
        if not overdue and not any(one.is_settled for one in live):
            return None
        if self._awaits_a_node(idle):
            return None
        chains = Chains(standings, self.attempt.world_size, now)
        if stuck := chains.deadlocked():
            # The ranks that a deadlock holds up come to a halt a moment apart.
            idle = min(standings[rank].idle(now) for rank in stuck)
            if idle < SILENT_S and not all(one.is_settled for one in live):
                return None
            waits = {rank: chains.waits[rank] for rank in stuck}
        elif overdue and (
            explicit is not None or self._limit.is_passed(idle, standings, chains, now)
        ):
            waits = chains.waits
        else:
            return None
        hang = explain(standings, waits, bool(stuck), idle, now)
        watched = waits or [rank for rank, one in standings.items() if not one.process.ended]
        hang.evidence["progress"] = {str(rank): self._progress(rank) for rank in sorted(watched)}
        return hang

    def _awaits_a_node(self, idle: float) -> bool:
        """Ranks without a log may be at work on a node whose first shipment has yet to come."""
        attempt = self.attempt
        nodes = [node for node in attempt.nodes if node.is_shipped]
        if not nodes or len(attempt.ranks) >= attempt.world_size:
            return False
        if any(node.is_cut_off for node in nodes):
            return True
        is_complete = 0 < max(node.expected for node in nodes) <= len(nodes)
        return idle < UNDELIVERED_S and not (is_complete and all(n.has_ranks for n in nodes))

    def _was_suspended(self, now: float, live: list[standing.Standing]) -> bool:
        """After Ctrl-Z or a laptop's sleep, the ranks get a moment to speak again."""
        asked_at, self._asked_at = self._asked_at, now
        if not all(one.silence(now) for one in live):
            self._woke_at = None
        elif self._woke_at is None and asked_at is not None and now - asked_at > SILENT_S:
            self._woke_at = now
        return self._woke_at is not None and now - self._woke_at < SILENT_S

    def _is_blurred(self, hang: Finding, now: float) -> bool:
        """Ranks that are being ended, or fall silent as they wait, leave a hang as it was."""
        waiting = {rank for wait in hang.evidence.get("waits", ()) for rank in wait["waiting"]}
        return any(
            one.failed
            or one.timed_out
            or one.process.ended
            or (rank in waiting and one.silence(now))
            for rank, one in self.standings.items()
        )

    def _progress(self, rank: int) -> int:
        return self.standings[rank].progress + self.standings[rank].process.steps

    def _settled(self, hang: Finding) -> Finding:
        """Resolved, if a rank that it held up has moved on. A timeout is no moving on."""
        was_signalled = any(node.signals for node in self.attempt.nodes)
        timed_out = any(one.timed_out for one in self.standings.values())
        for name, progress in hang.evidence.get("progress", {}).items():
            one = self.standings.get(int(name))
            if one is None:
                continue
            has_gone_on = one.process.steps >= (hang.step or 0) + STEPS_AFTER_TIMEOUT
            if has_gone_on or not (one.failed or timed_out):
                finished = one.process.exit_code == 0 and not was_signalled
                if finished or self._progress(int(name)) > progress:
                    return replace(hang, resolved=True, severity=Severity.WARNING)
        return hang
