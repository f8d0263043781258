"""What an instrument is, and what it is shown of each step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .events import BaselineEvent, StepEvent

if TYPE_CHECKING:
    from .core import Probe
    from .models.placement import Placements


@dataclass
class Step:
    """The step in progress. Its tensors are lent for the length of one call: keep none."""

    number: int
    # What is written of it. Any field may hold a `Late` of its value.
    event: StepEvent = field(init=False)
    # The rows of the last `parameters` event, and the parameters themselves in the same order.
    rows: list[dict[str, Any]] = field(default_factory=list)
    parameters: list[Any] = field(default_factory=list)
    # Whether all of them are ordinary tensors, which can be read without `tensors.local`.
    plain: bool = False
    # The optimizer that is stepping, and the positions of its parameters.
    optimizer: Any = None
    optimizer_number: int = 0
    held: list[int] = field(default_factory=list)
    # For `read_gradients`: one for each parameter, or None where they cannot be seen; and whether
    # an optimizer is about to apply them.
    gradients: list[Any] | None = None
    applied: bool = True
    # How many optimizers have already stepped in this step.
    updates: int = 0
    # Whether the optimizer has a closure, which computes the gradients within its step.
    has_closure: bool = False
    # Whether its event went out before this optimizer stepped, so that new fields are lost.
    is_written: bool = False
    # The loss scale that the gradients still carry: a tensor, or None when they carry none.
    gradient_scale: Any = None

    def __post_init__(self) -> None:
        self.event = StepEvent(step=self.number) if self.number else BaselineEvent(step=0)

    @property
    def fields(self) -> dict[str, Any]:  # TRANSITION
        return vars(self.event)


class Instrument:
    """One thing that the probe records. Any error in a method turns that instrument off."""

    name = ""  # as TRACKER_OFF and the coverage give it

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def attach(self) -> None:
        """Once, perhaps before torch is imported: set up hooks with `probe.when_imported`."""

    def on_rank(self) -> None:
        """The process has become a rank and has a new log."""

    def on_run(self) -> None:
        """The process has moved to another run, as for the next trial of a sweep."""

    def on_loaded(self, path: str) -> None:
        """A checkpoint has been read."""

    def catch_up(self) -> None:
        """The count of steps is about to be read: record an update that no hook has shown."""

    def before_backward(self) -> None:
        """An outermost backward pass begins."""

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        """The tensors that it starts from, and whether the caller gave their gradients."""

    def after_backward(self) -> None:
        """It has ended."""

    def after_grad(self, roots: list[Any], seeded: bool, gradients: list[tuple[Any, Any]]) -> None:
        """`torch.autograd.grad` has returned: each of its inputs, with its gradient."""

    def on_unseen_pass(self) -> None:
        """A pass has run on tensors that cannot be looked at, as under `torch.func`."""

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        """The parameters are being described: declare what a framework knows of them."""

    def before_step(self, optimizer: Any) -> None:
        """An optimizer is about to update. The process may yet move to another run."""

    def read_baseline(self, step: Step) -> None:
        """Put the initial weights into the fields. Write nothing: no update may follow."""

    def read_gradients(self, step: Step) -> None:
        """Put `step.gradients` into the fields. Write nothing: no update may follow."""

    def on_baseline(self, step: Step) -> None:
        """Before the first update: `step.number` is 0, and the fields go into `baseline`."""

    def before_update(self, step: Step) -> None:
        """The weights have not yet been touched by `step.optimizer`."""

    def on_gradients(self, step: Step) -> None:
        """`step.optimizer` applies or skips the gradients that have just been read."""

    def after_update(self, step: Step) -> None:
        """An optimizer has stepped or was skipped. With several, it is called for each."""

    def on_exit(self) -> None:
        """The interpreter is ending."""

    def on_fork(self) -> None:
        """This is a forked child, which has no log, no rank and no threads."""
