"""Picks the failure that caused the others, and describes it."""

import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.collectives import with_valid_step
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_ranks
from tracker.analysis.rank_status import Cause, after_steps, how_it_ended, signal_name
from tracker.analysis.state import Attempt, Process, exit_code
from tracker.detectors.base import Detector, FindingKind
from tracker.detectors.crash.failures import Failure, Failures, Origin
from tracker.detectors.crash.nccl_timeout import NcclTimeout
from tracker.runners.probe.events import CallEvent, Event, ExceptionEvent

CRASH = FindingKind(
    "crash",
    meaning="A rank raised an exception or was killed. This is the one that failed first.",
    remedy="Fix this failure; the other ranks' errors follow from it.",
    causes=("collective_mismatch", "hang", "overflow_disagreement", "non_finite"),
    stops_job=True,
)

TRACEBACK_LINES = 40

_NATIVE = "Native code failed. Run with PYTHONFAULTHANDLER=1 to see the Python line that called it."
_ADVICE_BY_CODE: dict[int | None, str] = {
    -signal.SIGKILL: "That is usually the kernel's out-of-memory killer or a scheduler's limit: "
    "check `dmesg` on its host, and the run's memory use.",
    -signal.SIGTERM: "Something outside the job ended this rank; look at the scheduler's log.",
    -signal.SIGABRT: "Native code aborted; its output says why.",
    -signal.SIGSEGV: _NATIVE,
    -signal.SIGBUS: f"{_NATIVE} A full /dev/shm does this too.",
    None: "It was killed or called os._exit. Check `dmesg` on its host, and the job's last output.",
}


class Crash(Detector):
    KINDS = (CRASH,)
    WHOLE_ATTEMPT = True
    EVENTS = (CallEvent, *Failures.EVENTS, *NcclTimeout.EVENTS)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._failures = Failures()
        self._timeout = NcclTimeout(attempt)
        self._latest_calls: dict[Process, CallEvent] = {}

    def see_event(self, process: Process, event: Event) -> None:
        if isinstance(event, NcclTimeout.EVENTS):
            self._timeout.see(process, event)
        elif isinstance(event, CallEvent):
            self._latest_calls[process] = event
        else:
            self._failures.see(process, event)

    def findings(self, now: float) -> Iterable[Finding]:
        crash = self._find()
        return [with_valid_step(crash, self.attempt, self._latest_calls.values())] if crash else []

    def _find(self) -> Finding | None:
        attempt, run, first = self.attempt, self.attempt.run, self._failures.first
        if not (self._failures.any_process_ended or len(run.nodes) > 1):
            return None
        nodes = attempt.nodes
        failures = self._failures.among(attempt.ranks.values(), nodes)
        restarted = attempt.number < max(run.attempts, default=0)
        if timeout := self._timeout.finding(failures):
            return replace(timeout, kind=CRASH.name)
        if own := [one for one in failures if one.origin is Origin.OWN]:
            return self._own_failure(first(own), failures)
        if lost := self._lost_node(failures, restarted):
            return lost
        if not (run.over or restarted):  # the cause may have yet to be read
            return None
        if not restarted:  # an elastic launcher also terminates every rank when a node joins
            scripts = (one for one in run.drivers if one.node in nodes or not one.node.key)
            drivers = self._failures.among(scripts, nodes) if exit_code(nodes) != 0 else []
            if own := [one for one in drivers if one.exception and one.origin is Origin.OWN]:
                return self._own_failure(first(own), failures)
            if failures and first(failures).origin is Origin.TERMINATED:
                return self._own_failure(first(failures), failures)
        secondary = [one for one in failures if one.origin is Origin.PEER]
        return self._lost_peer(first(secondary), secondary) if secondary else None

    def _lost_node(self, failures: list[Failure], restarted: bool) -> Finding | None:
        """A node has vanished with its ranks, and that has ended the attempt."""
        processes = self.attempt.ranks
        lost = {r: one for r, one in processes.items() if one.node.has_vanished and not one.ended}
        others = [one for one in processes.values() if not one.node.has_vanished]
        has_failed = all(one.ended for one in others) and any(one.exit_code != 0 for one in others)
        if not (lost and (restarted or has_failed)):
            return None
        hosts = sorted({one.host for one in lost.values()})
        steps, followers = max(one.steps for one in lost.values()), sorted(f.rank for f in failures)
        return Finding(
            CRASH.name,
            Severity.ERROR,
            summary=f"The job lost {phrases.ranks(lost)}: {phrases.listed(hosts)} stopped "
            f"responding {after_steps(steps)}.",
            advice=Cause.HOST_LOST.value,
            # Its last steps were never uploaded, so the ranks that lost it know better.
            step=min((one.step for one in failures), default=steps + 1),
            ranks=tuple(sorted(lost)),
            evidence={"hosts": hosts, "echoes": followers, "details": _failed_later(followers)},
        )

    def _own_failure(self, first: Failure, failures: list[Failure]) -> Finding:
        exception, world_size = first.exception, self.attempt.world_size
        alike = [one for one in failures if exception and _error(one) == _error(first)] or [first]
        ranks = tuple(sorted(one.process.rank for one in alike if one.process.rank is not None))
        who = phrases.sentence(phrases.ranks(ranks)) if ranks else "The script"
        evidence = _evidence(first, sorted({one.rank for one in failures} - set(ranks)))
        summary, names = f"{who} {how_it_ended(first.code)}.", tuple[str, ...]()
        advice = _ADVICE_BY_CODE.get(first.code, "Its last output should say why.")
        if first.code == -signal.SIGABRT and world_size > 1:
            advice += " gloo aborts when tensors differ in size between ranks, NCCL on a timeout."
            evidence["details"] += _where_peers_were(failures)
        if exception:
            summary, advice = f"{who} raised {_headline(exception)}", "Fix this error."
            if 0 < len(ranks) < world_size:
                advice += " The errors that other ranks print after it are only its effects."
        if exception and (devices := exception.devices):
            places = [f"{phrases.listed(own)} on {device}" for device, own in devices.items()]
            summary += f" Module {exception.module} has {'; '.join(places)}."
            advice = (
                "Put the module's tensors on one device. If one is tied to a module on another "
                "device, keep a copy on each and add up their gradients."
            )
            names = tuple(next(iter(devices.values())))
        step = first.step if ranks else None
        if ranks and first.process.is_inference:  # it counts no steps
            step = self.attempt.step_under_way
        return Finding(CRASH.name, Severity.ERROR, summary, advice, step, ranks, names, evidence)

    def _lost_peer(self, first: Failure, failures: list[Failure]) -> Finding:
        """No rank failed by itself: one exited early, never arrived, or is not recorded here."""
        assert first.exception is not None
        failed = sorted(one.rank for one in failures)
        others = sorted(set(range(self.attempt.world_size)) - set(failed))
        finished = {r: one.steps for r, one in self.attempt.ranks.items() if one.exit_code == 0}
        exited = [rank for rank in others if rank in finished and finished[rank] < first.step]
        who, error = phrases.ranks(failed), _headline(first.exception)
        summary = f"{phrases.sentence(who)} lost the connection to another rank: {error}"
        advice = "Look at the ranks that did not raise this, and at the network between the hosts."
        evidence = _evidence(first, [])
        if exited and "timed out" not in first.exception.message.lower():
            summary = (
                f"{phrases.sentence(phrases.ranks(exited))} exited "
                f"{after_steps(finished[exited[0]])}, while {who} still needed "
                f"{'it' if len(exited) == 1 else 'them'}: {error}"
            )
            advice = "Give every rank the same number of batches, and let none exit early."
            evidence["exited_early"] = exited
        elif self.attempt.number and "connectFullMesh" in first.exception.message:
            advice = (
                "After a restart, torchrun's store may still hold the last attempt's addresses. "
                "With --standalone or --rdzv-backend=c10d, set "
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
            )
        ranks = tuple(exited or others or failed)
        return Finding(CRASH.name, Severity.ERROR, summary, advice, first.step, ranks, (), evidence)


def _failed_later(ranks: list[int]) -> list[str]:
    return [f"{phrases.sentence(phrases.ranks(ranks))} failed after it."] if ranks else []


def _where_peers_were(failures: list[Failure]) -> list[str]:
    """An abort leaves no traceback, but the ranks that lost the connection have theirs."""
    sites = (
        (one.rank, one.exception.site)
        for one in failures
        if one.origin is Origin.PEER and one.exception and one.exception.site
    )
    return [
        f"{phrases.sentence(phrases.ranks(ranks))} lost the connection at {site}."
        for site, ranks in list(group_ranks(sites).items())[:3]
    ]


def _error(failure: Failure) -> object:
    """Equal on ranks that raised the same error in the same place."""
    raised = failure.exception
    return raised and (raised.error, raised.site, failure.step, failure.origin)


def _headline(exception: ExceptionEvent) -> str:
    site = f" at {exception.site}" if exception.site else ""
    message = exception.message.partition("\n")[0][:300].rstrip(".!")
    return f"{exception.error}{site}" + (f": {message}." if message else ".")


def _evidence(first: Failure, followers: list[int]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    lines: list[str] = []
    if raised := first.exception:
        facts = {"traceback": raised.traceback, "error": raised.error, "site": raised.site}
        facts |= {"module": raised.module, "devices": raised.devices}
        lines = raised.traceback.splitlines()
    elif first.code is not None:
        facts = {"signal": signal_name(-first.code)} if first.code < 0 else {"code": first.code}
    if len(lines) > TRACEBACK_LINES:
        lines[TRACEBACK_LINES // 4 : -TRACEBACK_LINES * 3 // 4] = ["  ..."]
    known = {key: value for key, value in facts.items() if value}
    return known | {"echoes": followers, "details": lines + _failed_later(followers)}
