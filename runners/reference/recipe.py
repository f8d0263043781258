"""What to train, how, and with which fault."""

from dataclasses import dataclass


class InvalidRecipe(ValueError):
    """The recipe cannot work, as with more pipeline stages than blocks."""


def require(met: bool, what: str, who: str = "fault") -> None:
    if not met:
        raise InvalidRecipe(f"this {who} needs {what}.")


@dataclass(frozen=True)
class Recipe:
    model: str = "vit"
    strategy: str = "single"
    precision: str = "fp32"
    optimizer: str = "adamw"
    seed: int = 0
    steps: int = 20
    batch: int = 48  # over all ranks
    width: int = 32
    depth: int = 2
    clip: float | None = None
    load: str | None = None
    save: str | None = None
    workers: int = 0  # started by this process, which then is their driver
    fault: str | None = None
    where: str = "blocks.1.up*"
    size: float = 0.01
    at: int = 1
