"""Puts into words a wrong scale that only many parameters or steps together show."""

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.bias import first_bias
from tracker.compare.causes import clipping
from tracker.compare.causes.divergence import Cause, divergence, named
from tracker.compare.measurements import Measurements
from tracker.compare.result import Quantity, percent


def finding(runs: Measurements) -> Finding | None:
    hidden = np.log([clipping.hidden_ratio(runs, at) for at in runs.judged])
    if (bias := first_bias(runs, hidden)) is None:
        return None
    names = [name for param in bias.params for name in param.pair.names]
    what = f"the {bias.quantity}" + ("" if bias.is_everywhere else f" of {named(names)}")
    size = f"{percent(abs(bias.factor - 1))} {'larger' if bias.factor > 1 else 'smaller'}"
    summary = f"From step {bias.steps[0]} {what} are {size} than the reference's"
    cause = Cause.GRADIENT_SCALE
    advice = (
        "Check what the loss is divided by: the tokens of the global batch, and not a mean of "
        "means or a count that includes padding. Then check any loss scale and loss weights."
    )
    if bias.before_clipping:
        summary += ", before they are clipped"
    elif bias.quantity is Quantity.UPDATES:
        cause, summary = Cause.UPDATES, f"{summary}, though the gradients agree"
        advice = "Check the rate that the optimizer really applies, and its bias correction."
    elif not bias.is_everywhere:
        advice = "Look for a hook, a custom backward or a reduction that scales these gradients."
    seen = f"{'step' if len(bias.steps) == 1 else 'steps'} {phrases.spans(bias.steps)}"
    detail = (
        f"That is the median over {phrases.count(len(bias.params), 'parameter')} at {seen}; "
        f"rounding explains up to {percent(bias.allowed)} of a change in scale."
    )
    return divergence(
        cause,
        f"{summary}.",
        advice,
        step=bias.steps[0],
        parameters=names,
        ranks=(rank for param in bias.params for rank in param.pair.candidate.ranks),
        details=[detail],
        ratio=bias.factor,
        clipping="hides_it" if bias.before_clipping else None,
    )
