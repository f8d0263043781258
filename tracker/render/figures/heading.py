"""The head of a run's pages: is it all right, how far is it, and what is its loss?"""

import time
from collections import Counter

from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Status
from tracker.analysis.findings import Severity
from tracker.render.figures.markup import join, swatch, tag, time_text, value_text
from tracker.render.figures.panels import health, status_pill
from tracker.store import Store
from tracker.store.pace import Pace, pace

# What Hugging Face, Lightning, diffusers and nanoGPT call the number of optimizer steps to take.
_PLANNED_KEYS = ("max_steps", "max_train_steps", "max_iters")


def heading(store: Store, run: Assessment, colour: str | None = None) -> Markup:
    about = run.description
    unresolved = Counter(f.severity for f in run.findings if f.is_alarm and not f.resolved)
    title = [
        tag("h1", colour and swatch(colour), about.name or run.run_id),
        status_pill(run.status),
        bool(unresolved) and health(unresolved[Severity.ERROR], unresolved[Severity.WARNING]),
        [tag("span.pill.quiet", name) for name in [*about.tags, *["archived"] * about.archived]],
    ]
    setting = {
        "Ranks": f"{run.world_size:,}" if run.world_size else "",
        "Layout": run.layout if run.world_size > 1 else "",
        "Attempts": str(run.attempts) if run.attempts > 1 else "",
        "Started (UTC)": time_text(about.started_at),
        "Project": about.project or "",
        "Id": run.run_id,
    }
    lately = pace(store, run) if run.ended_at is None else None
    return join(
        tag("div.heading", title),
        tag("div.facts", _facts("main", _progress(run, lately)), _facts("minor", setting)),
        about.notes and tag("p.notes", about.notes),
    )


def _facts(kind: str, facts: dict[str, str]) -> Markup:
    pairs = [tag("div", tag("dt", k), tag("dd", v, data_fact=k)) for k, v in facts.items() if v]
    return tag(f"dl.{kind}", pairs)


def _planned(run: Assessment) -> tuple[str, int] | None:
    """The setting that says how many steps to take, while the run is short of them."""
    for key in _PLANNED_KEYS:
        value = run.description.config.get(key)
        if run.updates and isinstance(value, int) and value > run.steps:
            return key, value
    return None


def _progress(run: Assessment, lately: Pace | None) -> dict[str, str]:
    started, now = run.description.started_at, time.time()
    loss = "Final loss" if run.ended_at else "Loss"
    facts = {"Steps": f"{run.steps:,}"}
    if planned := _planned(run):
        facts[f"Towards {planned[0]}"] = f"{100 * run.steps // planned[1]}% of {planned[1]:,}"
    facts |= {f"{loss} ({model})": value_text(one) for model, one in run.final_losses.items()}
    facts[loss] = "" if run.final_losses else value_text(run.final_loss)
    if started:
        so_far = phrases.duration(max(0, (run.ended_at or now) - started))
        facts["Took" if run.ended_at else "Time so far"] = so_far
    if lately:
        facts["Last step"] = f"{phrases.duration(max(1, now - lately.last_step_at))} ago"
    if lately and lately.seconds_per_step and run.status is Status.RUNNING:
        facts["Per step"] = phrases.duration(lately.seconds_per_step)
        if planned:
            left = (planned[1] - run.steps) * lately.seconds_per_step
            facts["Time left"] = f"about {phrases.duration(left)}"
    return facts
