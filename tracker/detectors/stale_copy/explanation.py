"""Puts the verdict on some copies into a finding."""

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.steps import Parameter
from tracker.detectors.base import FindingKind
from tracker.detectors.stale_copy.history import CopyHistory
from tracker.detectors.stale_copy.saved_averages import StaleAverage
from tracker.detectors.stale_copy.verdicts import Fault, Judge, Verdict

STALE_COPY = FindingKind(
    "stale_copy",
    meaning="A model that follows the trained one (a rollout engine, a target network, an EMA) is "
    "in use, and was refreshed in part, to no effect, or no longer.",
    remedy="Check which names the refresh sends and which it drops, and that it still runs.",
    needs_all="events",
)

_ADVICE = {
    Fault.PARTIAL: "Compare the names that the refresh sends with those that the copy has, and "
    "fail on any that is left over. If layers were unfrozen later, list the parameters again then.",
    Fault.UNCHANGED: "Take the weights from the trained model anew for each refresh, check that "
    "their names fit the copy's, and write them in place.",
    Fault.STOPPED: "Look at the condition under which the refresh runs, at whether it takes new "
    "weights each time, and for a generator such as `parameters()` that is used twice.",
    Fault.ROUNDED: "Keep the average in float32, and cast it only to use it.",
    Fault.LEFT_OUT: "Check that the refresh goes to every copy.",
    Fault.NEVER: "Check that the update runs, writes in place (`lerp_`, `copy_`) and not to a "
    "temporary, and does not loop over a generator that is used up.",
}
_ADAPTER_ADVICE = "Send the adapter with each refresh, or merge it into the weights that are sent."


def explain(
    copies: list[CopyHistory], judged: list[tuple[Judge, Verdict]], trained: list[Parameter]
) -> Finding:
    """For copies of one kind with one fault."""
    judge, verdict = min(judged, key=lambda pair: pair[1].step)
    description = judge.copy.description
    numbers = sorted({n for _, one in judged for own in one.stale.values() for n in own})
    names = list(dict.fromkeys(trained[n].name for n in numbers))
    site = next((f"{one.file}:{one.line}" for one in reversed(description.stack)), None)
    is_adapter = judge.matching.merged.issuperset(numbers) or all(
        "lora" in n.lower() for n in names
    )
    is_adapter &= verdict.fault in (Fault.PARTIAL, Fault.UNCHANGED)
    details = list(_details(judge, verdict, trained, site))
    return Finding(
        kind=STALE_COPY.name,
        severity=Severity.WARNING if verdict.is_certain else Severity.INFO,
        summary=_summary(copies, verdict, trained[numbers[0]].model, names),
        advice=_ADAPTER_ADVICE if is_adapter else _ADVICE[verdict.fault],
        step=verdict.step,
        ranks=tuple(sorted({one.process.rank for one in copies if one.process.rank is not None})),
        parameters=tuple(names),
        evidence={
            "fault": verdict.fault.value,
            "copy": description.model,
            "site": site,
            "details": details,
        },
        key=f"{description.model}/{description.within}/{site}/{verdict.fault}",
    )


def explain_saved(average: StaleAverage, trained: list[Parameter]) -> Finding:
    save, names = average.save, [trained[n].name for n in average.stale]
    where = f"`{average.prefix}` in {save.path}" if average.prefix else f"in {save.path}"
    return Finding(
        kind=STALE_COPY.name,
        severity=Severity.WARNING,
        summary=f"The average {where}, saved after step {phrases.step(save.event.step)}, follows "
        f"the trained {trained[average.stale[0]].model} only in part. It still has the initial "
        f"values of {phrases.listed(names)}.",
        advice=_ADVICE[Fault.PARTIAL],
        step=save.event.step,
        ranks=(save.rank,),
        parameters=tuple(names),
        evidence={"fault": Fault.PARTIAL.value, "path": save.path},
        key="saved",
    )


def holder(copies: list[CopyHistory]) -> str:
    """Such as `vLLM's Qwen2ForCausalLM on ranks 2-3`."""
    description, processes = copies[0].description, [copy.process for copy in copies]
    name = f"`{description.within}`" if description.within else description.model
    places = []
    if ranks := [one.rank for one in processes if one.rank is not None]:
        places.append(f"on {phrases.ranks(ranks)}")
    if others := sorted({f"{one.pid} on {one.host}" for one in processes if one.rank is None}):
        places.append(f"in process{'es' if len(others) > 1 else ''} {phrases.listed(others)}")
    whose = f"{description.engine}'s" if description.engine else "the copy"
    return f"{whose} {name} {' and '.join(places)}"


def _summary(copies: list[CopyHistory], verdict: Verdict, model: str, names: list[str]) -> str:
    who = holder(copies)
    who = who if copies[0].description.engine else phrases.sentence(who)
    since, stale = phrases.step(verdict.step), phrases.listed(names)
    match verdict.fault:
        case Fault.PARTIAL:
            fact = f"follows the trained {model} only in part"
        case Fault.UNCHANGED:
            fact = f"is refreshed again and again, but never changes while {model} trains"
        case Fault.STOPPED:
            last = phrases.step(verdict.last_update or 0)
            pace = {None: "", 1: " every step"}.get(
                verdict.period, f" every {verdict.period} steps"
            )
            fact = f"followed the trained {model}{pace} until step {last}, and no longer does"
        case Fault.ROUNDED:
            fact = f"is updated again and again, but has hardly moved towards the trained {model}"
        case Fault.LEFT_OUT:
            fact = f"is never refreshed, while others like it follow the trained {model}"
        case Fault.NEVER:
            fact = f"began equal to the trained {model}, and has never been refreshed"
    return f"{who} {fact}. Since step {since} it has run with old values of {stale}."


def _details(
    judge: Judge, verdict: Verdict, trained: list[Parameter], site: str | None
) -> list[str]:
    copy, rows, lines = judge.copy, judge.copy.description.rows, []
    renamed = [
        rows[at].name
        for at, own in verdict.stale.items()
        if not (
            rows[at].name.endswith(name := trained[own[0]].name) or name.endswith(rows[at].name)
        )
    ]
    if renamed and verdict.fault is Fault.PARTIAL:
        lines.append(f"The copy has other names for them: {phrases.listed(renamed)}.")
    if "partial_load" in copy.hows and verdict.fault in (Fault.PARTIAL, Fault.UNCHANGED):
        lines.append("`load_state_dict` returned missing keys, which `strict=False` lets pass.")
    narrow = {rows[at].dtype for at in verdict.stale} & {"bfloat16", "float16"}
    if narrow and (verdict.fault is Fault.ROUNDED or copy.hows == {"write"}):
        lines.append(f"It is kept in {min(narrow)}, in which a small update rounds away.")
    if verdict.fault is Fault.STOPPED and copy.futile:
        lines.append("It is still refreshed, with values that it already has.")
    if not verdict.is_certain:
        lines.append("This may be intended: nothing shows that it is meant to have newer values.")
    return [*lines, *([f"It is called at {site}."] if site else [])]
