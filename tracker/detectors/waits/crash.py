"""The first failure of a job, apart from its echoes."""

import signal
from collections.abc import Iterable
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import Attempt, Node, Place, Process, exit_code
from tracker.detectors.base import Detector
from tracker.detectors.waits import reasons, timeouts, wording
from tracker.detectors.waits.failures import SHUTDOWN_S, Failure, Origin, is_interruption
from tracker.detectors.waits.untrained import Untrained
from tracker.runners.probe.events import Event

TRACEBACK_LINES = 40

_FIX = "Fix this error."
_ECHOES = "What other ranks print after it only follows from it."
_NATIVE = "Native code failed. Run with PYTHONFAULTHANDLER=1 to see the Python line that called it."
_ABORTS = (
    "gloo does so when the ranks' tensors differ in size, and NCCL when a collective times out."
)
_BY_CODE: dict[int | None, str] = {
    -signal.SIGKILL: "That is usually the kernel's out-of-memory killer or a scheduler's limit: "
    "check `dmesg` on its host, and the run's memory use.",
    -signal.SIGTERM: "Something outside the job ended this rank; look at the scheduler's log.",
    -signal.SIGABRT: "Native code gave up and printed why.",
    -signal.SIGSEGV: _NATIVE,
    -signal.SIGBUS: f"{_NATIVE} A full /dev/shm does this too.",
    None: "It was killed or called os._exit. Check `dmesg` on its host, and the job's last output.",
}


class Crash(Detector):
    EVENTS = ("exception", "exit", "reaped", "handover", "call", *timeouts.EVENTS)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._exceptions: dict[Process, Event] = {}
        self._timeouts = timeouts.Timeouts(attempt)
        self._exits: dict[Process, Event] = {}
        self._reaped: dict[Place, Event] = {}
        self._reported: dict[Place, int] = {}  # the order in which a launcher gave them
        self._untrained = Untrained(attempt)

    def see_event(self, process: Process, event: Event) -> None:
        if event["type"] in timeouts.EVENTS:
            self._timeouts.see(process, event)
        elif event["type"] == "call":
            self._untrained.see_call(process.rank or 0, event)
        elif event["type"] == "reaped":
            self._reaped[process.beside(event["pid"])] = event
        elif event["type"] != "exception":
            self._exits[process] = event
        else:
            self._exceptions[process] = event
            for order, child in enumerate(event.get("children", ())):
                self._reported[process.beside(child["pid"])] = order

    def findings(self, now: float) -> Iterable[Finding]:
        return map(self._untrained.placed, self._found())

    def _found(self) -> list[Finding]:
        attempt, run = self.attempt, self.attempt.run
        if not (self._exceptions or self._exits or self._reaped or len(run.nodes) > 1):
            return []
        nodes = attempt.nodes
        failures = self._failures(attempt.ranks.values(), nodes)
        own = [failure for failure in failures if failure.origin is Origin.OWN]
        restarted = attempt.number < max(run.attempts, default=0)
        if timeout := self._timeouts.finding(failures):
            return [timeout]
        if own:
            return [self._of_its_own(self._first(own), failures)]
        if gone := self._vanished(restarted):
            return [_of_a_node(gone, failures)]
        if not (run.over or restarted):  # the cause may have yet to be read
            return []
        # An elastic launcher also terminates every rank when a node joins.
        terminated = [one for one in failures if one.origin is Origin.TERMINATED and not restarted]
        echoes = [failure for failure in failures if failure.origin is Origin.ECHO]
        failed = not restarted and exit_code(nodes) != 0
        scripts = (one for one in run.drivers if one.node in nodes or not one.node.key)
        drivers = self._failures(scripts, nodes) if failed else []
        if own := [one for one in drivers if one.exception and one.origin is Origin.OWN]:
            return [self._of_its_own(self._first(own), failures)]
        if failures and (first := self._first(failures)) in terminated:
            return [self._of_its_own(first, failures)]
        return [self._of_a_peer(self._first(echoes), echoes)] if echoes else []

    def _vanished(self, restarted: bool) -> list[Process]:
        """The ranks that went with their node, once that has ended the attempt."""
        ranks = self.attempt.ranks.values()
        gone = [process for process in ranks if process.node.has_vanished and not process.ended]
        others = [process for process in ranks if not process.node.has_vanished]
        has_failed = all(p.ended for p in others) and any(p.exit_code != 0 for p in others)
        return gone if restarted or has_failed else []

    def _failures(self, processes: Iterable[Process], nodes: list[Node]) -> list[Failure]:
        interruptions = [
            (process.host, event["time"] - SHUTDOWN_S / 2)  # it raises once its ranks have ended
            for process, event in self._exceptions.items()
            if process.rank is None and is_interruption(event)
        ]
        found = filter(None, map(self._failure, processes))
        return [one for one in found if not one.was_asked_for(nodes, interruptions)]

    def _failure(self, process: Process) -> Failure | None:
        place, exception = process.place, self._exceptions.get(process)
        left, reaped = self._exits.get(process, {}), self._reaped.get(place, {})
        if left.get("type") == "handover":
            return None
        code = process.exit_code if place in self._reported else reaped.get("code")
        code = left.get("code") if code is None or process.was_dismissed else code
        if exception is not None and not exception.get("handled") and code != 0:
            return Failure(process, code, exception, exception["time"])
        if code == 0 or not (left or reaped or code):
            return None
        if code is None and (process.node.ended or {"code": 0})["code"] == 0:
            return None  # os._exit(0) leaves no more trace than a kill does
        if exception is not None and exception.get("step", 0) <= process.steps:
            exception = None  # it went on from there
        return Failure(process, code, exception, (exception or left or reaped).get("time", 0.0))

    def _first(self, failures: list[Failure]) -> Failure:
        """By the clock within a host, and by step between hosts."""
        firsts: dict[str, Failure] = {}
        for failure in sorted(failures, key=self._moment):
            firsts.setdefault(failure.process.host, failure)
        return min(firsts.values(), key=lambda one: (one.step, one.process.rank or 0))

    def _moment(self, failure: Failure) -> tuple[float, int]:
        """A launcher's first failure came before the others, though it was seen to end later."""
        process = failure.process
        order = self._reported.get(process.place, 1)
        unseen = order == 0 and failure.exception is None
        return 0.0 if unseen else failure.time or float("inf"), process.rank or 0

    def _of_its_own(self, first: Failure, failures: list[Failure]) -> Finding:
        exception = first.exception or {}
        alike = [one for one in failures if exception and _cause(one) == _cause(first)] or [first]
        ranks = sorted(one.process.rank for one in alike if one.process.rank is not None)
        who = phrases.sentence(phrases.ranks(ranks)) if ranks else "The script"
        echoes = sorted({one.process.rank or 0 for one in failures} - set(ranks))
        evidence = _evidence(first, echoes)
        advice, parameters = _BY_CODE.get(first.code, "Its last output should say why."), ()
        summary = f"{who} {wording.ending(first.code)}."
        if first.code == -signal.SIGABRT and self.attempt.world_size > 1:
            advice = f"{advice} {_ABORTS}"
            evidence["details"] += _where_others_were(failures)
        if exception:
            summary = f"{who} raised {_headline(exception)}"
            advice = f"{_FIX} {_ECHOES}" if self.attempt.world_size > len(ranks) > 0 else _FIX
        if devices := exception.get("devices"):
            places = [f"{phrases.listed(names)} on {device}" for device, names in devices.items()]
            summary += f" Module {exception['module']} has {'; '.join(places)}."
            advice = (
                "Put the module's tensors on one device. If one is tied to a module on another "
                "device, keep a copy on each and add up their gradients."
            )
            parameters = tuple(next(iter(devices.values())))
        step = first.step if ranks else None
        return Finding(
            Kind.CRASH, Severity.ERROR, summary, advice, step, tuple(ranks), parameters, evidence
        )

    def _of_a_peer(self, first: Failure, echoes: list[Failure]) -> Finding:
        """No rank failed by itself: one left early, never came, or is not recorded here."""
        assert first.exception is not None
        lost = sorted(one.process.rank or 0 for one in echoes)
        others = sorted(set(range(self.attempt.world_size)) - set(lost))
        left = [
            rank
            for rank in others
            if (peer := self.attempt.ranks.get(rank)) and peer.exit_code == 0
            if peer.steps < first.step
        ]
        who = phrases.ranks(lost)
        summary = f"{phrases.sentence(who)} lost a peer: {_headline(first.exception)}"
        advice = "Look at the ranks that did not raise this, and at the network between the hosts."
        if left and "timed out" not in first.exception.get("message", "").lower():
            steps = wording.after(self.attempt.ranks[left[0]].steps)
            summary = (
                f"{phrases.sentence(phrases.ranks(left))} ended {steps}, while {who} still "
                f"needed {'it' if len(left) == 1 else 'them'}: {_headline(first.exception)}"
            )
            advice = "Give every rank the same number of batches, and let none leave early."
        ranks = tuple(left or others or lost)
        evidence = _evidence(first, [])
        return Finding(Kind.CRASH, Severity.ERROR, summary, advice, first.step, ranks, (), evidence)


def _of_a_node(gone: list[Process], failures: list[Failure]) -> Finding:
    hosts = sorted({process.host for process in gone})
    ranks = tuple(sorted(process.rank or 0 for process in gone))
    steps = max(process.steps for process in gone)
    echoes = sorted(one.process.rank or 0 for one in failures)
    details = [f"{phrases.sentence(phrases.ranks(echoes))} failed after it."] if echoes else []
    return Finding(
        Kind.CRASH,
        Severity.ERROR,
        summary=f"{phrases.sentence(phrases.ranks(ranks))} vanished with {phrases.listed(hosts)}, "
        f"last heard from {wording.after(steps)}.",
        advice=reasons.VANISHED,
        # Its last steps were never shipped, so those that lost it know better.
        step=min((one.step for one in failures), default=steps + 1),
        ranks=ranks,
        evidence={"hosts": hosts, "echoes": echoes, "details": details},
    )


def _where_others_were(failures: list[Failure]) -> list[str]:
    """An abort leaves no line, but the ranks that lost the connection have theirs."""
    sites = (
        (one.process.rank or 0, one.exception["site"])
        for one in failures
        if one.origin is Origin.ECHO and one.exception and "site" in one.exception
    )
    return [
        f"{phrases.sentence(phrases.ranks(ranks))} lost the connection at {site}."
        for site, ranks in list(wording.grouped(sites).items())[:3]
    ]


def _cause(failure: Failure) -> tuple[Any, ...]:
    exception = failure.exception or {}
    return failure.origin, failure.step, exception.get("error"), exception.get("site")


def _headline(exception: Event) -> str:
    site = f" at {exception['site']}" if "site" in exception else ""
    message = exception.get("message", "").partition("\n")[0][:300].rstrip(".!")
    return f"{exception['error']}{site}" + (f": {message}." if message else ".")


def _evidence(first: Failure, echoes: list[int]) -> dict[str, Any]:
    exception = first.exception or {}
    kept = ("traceback", "error", "site", "module", "devices")
    evidence = {key: exception[key] for key in kept if key in exception}
    if first.code is not None and not exception:
        signalled = {"signal": wording.signal_name(-first.code)}
        evidence |= signalled if first.code < 0 else {"code": first.code}
    lines = exception.get("traceback", "").splitlines()
    if len(lines) > TRACEBACK_LINES:
        lines[TRACEBACK_LINES // 4 : -TRACEBACK_LINES * 3 // 4] = ["  ..."]
    if echoes:
        lines.append(f"{phrases.sentence(phrases.ranks(echoes))} failed after it.")
    return evidence | {"echoes": echoes, "details": lines}
