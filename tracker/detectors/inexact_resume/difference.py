"""One way in which a resume differs from what was saved, and what to do about it."""

from collections.abc import Iterable
from dataclasses import dataclass

from tracker.analysis import phrases

HALF = ("bfloat16", "float16")
ADVICE = {
    "weights": "Load the state dict into the model that is trained, with strict=True, and mind a "
    "`module.` in front of its keys.",
    "weights changed": "Load with strict=True, and initialise the model, or copy master weights "
    "from it, only where that does not undo the load.",
    "weights rounded": "Save and load the float32 weights, master weights included, with no cast "
    "to 16 bits on the way.",
    "weights foreign": "Have each rank load the file that it saved itself.",
    "weights mixed": "Resume from the trained weights of the same save, and not from an average "
    "or from the best ones.",
    "buffers": "Save and load the model's whole state dict, which has its buffers too.",
    "optimizer": "Pass the saved state to optimizer.load_state_dict.",
    "optimizer changed": "Load the optimizer's state last, into the optimizer that steps, and "
    "leave it as it is.",
    "optimizer rounded": "Optimizer.load_state_dict casts the state to its parameter's dtype. Copy "
    "the saved tensors in after it, and save them without a cast.",
    "optimizer swapped": "A state dict knows parameters only by their position. Give them to the "
    "optimizer in the same order each time, and not from a set.",
    "optimizer count": "Restore each parameter's `step` too: bias correction depends on it.",
    "schedule": "Load the scheduler's state dict after the scheduler has been made.",
    "scale": "Pass the saved state to scaler.load_state_dict.",
    "data": "Save the place in the data, and skip exactly the batches that were trained on, or use "
    "a loader that has a state dict.",
    "data order": "Call sampler.set_epoch with the saved epoch, or restore the state of the "
    "generator that shuffles.",
}


@dataclass(frozen=True)
class Difference:
    reason: str  # a key of `ADVICE`
    clause: str
    parameters: tuple[str, ...] = ()
    # Starting afresh from another run's weights is fine-tuning, and no fault.
    is_certain: bool = False
    may_be_meant: bool = False  # even in a resume

    @property
    def what(self) -> str:
        return self.reason.split()[0]

    @property
    def is_whole_part(self) -> bool:
        """Whether a part of the checkpoint was not restored at all."""
        is_whole_optimizer = self.reason == "optimizer" and not self.parameters
        return is_whole_optimizer or self.reason in ("weights", "schedule", "scale")


def named(names: Iterable[str]) -> tuple[str, tuple[str, ...]]:
    """In words, and as a finding's parameters. A flat partition, for one, has no name."""
    every = list(dict.fromkeys(names))
    known = tuple(name for name in every if not name.startswith("#"))
    return phrases.listed(known) or phrases.count(len(every), "tensor"), known


def is_rounded(digest: int, dtype: str) -> bool:
    """Whether float32 values have only 16 bits of precision.

    A digest is a sum of multiples of their words, so it ends in at least as many zeros as they do.
    """
    return dtype == "float32" and digest != 0 and digest % (1 << 13) == 0


def as_float32(digest: int, dtype: str) -> int:
    """The digest that bfloat16 values have as float32, whose upper halves they are."""
    return (digest << 16) % (1 << 64) if dtype == "bfloat16" else digest
