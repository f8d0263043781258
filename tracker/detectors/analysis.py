"""Hands one run's events to the detectors of its attempts, and gathers what they conclude."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace

from tracker.assessment import Assessment, Coverage, Member, Status
from tracker.detectors.alignment import Alignment
from tracker.detectors.base import Detector
from tracker.detectors.catalogue import DETECTORS
from tracker.detectors.state import Attempt, Process, RunState
from tracker.logs.description import Description
from tracker.logs.reader import Event
from tracker.logs.records import Step, Table


class Analysis:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.state = RunState()
        self.processes: dict[str, Process] = {}
        self.description = Description(name=run_id)
        self.detectors: dict[int, list[Detector]] = {}
        self.alignments: dict[int, Alignment] = {}
        self.shared: list[tuple[Process, Event]] = []
        self._attempt(0)

    def _attempt(self, number: int) -> Attempt:
        if number not in self.state.attempts:
            attempt = self.state.attempts[number] = Attempt(number, self.state)
            self.detectors[number] = [kind(attempt) for kind in DETECTORS]
            self.alignments[number] = Alignment(attempt)
            for p, e in self.shared:
                for d in self.detectors[number]:
                    if e["type"] in d.EVENTS:
                        d.see_event(p, e)
        return self.state.attempts[number]

    def see(self, log: str, events: Iterable[Event], heard_at: float) -> None:
        for e in events:
            kind = e["type"]
            if kind == "process":
                p = self.processes[log] = Process(
                    log,
                    e["role"],
                    e["host"],
                    e["pid"],
                    e.get("parent"),
                    e["time"],
                    e.get("rank"),
                    e.get("attempt", 0),
                    e.get("world_size", 1),
                )
                if p.rank is not None:
                    a = self._attempt(p.attempt)
                    a.ranks[p.rank] = p
                    a.world_size = p.world_size
                elif p.role == "supervisor":
                    self.state.supervisor = p
                else:
                    self.state.drivers.append(p)
            p = self.processes[log]
            p.heard_at, p.last_time = heard_at, e["time"]
            if kind in ("run", "update"):
                self.description = self.description.after(e)
                self.state.settings = self.description.settings
            elif kind == "parameters":
                p.table = Table.from_event(e)
            elif kind in ("step", "baseline") and p.rank is not None:
                p.last_step = Step(p.rank, e, p.table)
                self.alignments[p.attempt].add(p.last_step)
            elif kind in ("exit", "handover"):
                p.ended, p.exit_code = True, e.get("code")
            elif kind == "reaped":
                for q in self.processes.values():
                    if q.pid == e["pid"]:
                        q.ended, q.exit_code = True, e.get("code", q.exit_code)
            elif kind == "signal":
                self.state.signals.append(e)
            elif kind == "kill":
                self.state.kill = e
            elif kind == "ended":
                self.state.ended = e
                self.state.over = True
            if p.rank is None:
                self.shared.append((p, e))
            for n, ds in self.detectors.items():
                if p.rank is None or n == p.attempt:
                    for d in ds:
                        if kind in d.EVENTS:
                            d.see_event(p, e)

    def assess(self, now: float) -> Assessment:
        for n, alignment in self.alignments.items():
            for step in alignment.ready():
                for d in self.detectors[n]:
                    d.see_step(step)
        found = tuple(
            replace(f, attempt=n)
            for n, ds in self.detectors.items()
            for d in ds
            for f in d.findings(now)
        )
        last, ended = self.state.attempts[max(self.state.attempts)], self.state.ended
        status = (
            Status.RUNNING
            if not ended
            else Status.HUNG
            if self.state.kill
            else Status.FAILED
            if ended["code"]
            else Status.FINISHED
        )
        members = tuple(
            Member(p.log, p.attempt, p.rank, p.host, p.pid, p.device, p.steps, p.exit_code)
            for p in self.processes.values()
            if p.role in ("rank", "driver")
        )
        return Assessment(
            self.run_id,
            self.description,
            status,
            ended and ended["time"],
            ended and ended["code"],
            len(self.state.attempts),
            last.world_size,
            max((p.steps for p in last.ranks.values()), default=0),
            None,
            "single",
            Coverage(),
            found,
            (),
            members,
        )
