"""Names parameters so that a reader can tell them from their namesakes in other models."""

from collections.abc import Iterable

from tracker.analysis import phrases
from tracker.analysis.steps import Parameter, Step, Table


def at(step: Step, positions: Iterable[int]) -> list[Parameter]:
    parameters = step.table.parameters
    return [parameters[position] for position in positions if position < len(parameters)]


def names(parameters: Iterable[Parameter]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parameter.name for parameter in parameters))


def listed(parameters: Iterable[Parameter], tables: Iterable[Table]) -> str:
    """`a and b`, or `a and b of Critic` where a rank has another model with one of these names."""
    keys = list(dict.fromkeys((parameter.model, parameter.name) for parameter in parameters))
    wanted = {name for _, name in keys}
    found = ([name for _, name in table.positions if name in wanted] for table in set(tables))
    if all(len(own) == len(set(own)) for own in found):
        return phrases.listed(list(dict.fromkeys(name for _, name in keys)))
    if len({model for model, _ in keys}) == 1:
        return f"{phrases.listed([name for _, name in keys])} of {keys[0][0]}"
    return phrases.listed([f"{name} of {model}" for model, name in keys])
