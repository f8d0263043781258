"""Two simulated ranks of a larger job, whose steps are thinned by the probe's own budget."""

import os
from typing import Any
from unittest import mock

from benchmarks.simulation import Drift, Layout, SimulatedRun, parameter_rows
from benchmarks.workspace import Workspace
from tracker.runners.probe.core import Probe, Step
from tracker.runners.probe.instruments.budget.thinning import Budget
from tracker.runners.probe.models.placement import Placements

RANKS, PARAMETERS = 64, 300


class LongRun(SimulatedRun):
    """Under default settings. By its clock, `steps` steps bring it to the present."""

    def __init__(
        self, workspace: Workspace, layout: Layout, steps: int, drift: Drift | None = None
    ) -> None:
        self.data = workspace.new_data()
        super().__init__(self.data, 2, PARAMETERS, layout=layout, ago=steps, drift=drift)
        self._rows, placements = parameter_rows(PARAMETERS, layout), Placements({})
        placements.group(range(RANKS))
        # The cap would also heed this machine's free disk.
        with mock.patch.dict(os.environ, {"TRACKER_SIZE_CAP": "off"}, clear=True):
            probe = Probe(str(workspace.new_data().path), [Budget])
            self._budget = budget = probe.instrument(Budget)
            vars(budget).update(clock=lambda: self.steps, _log_size=lambda: self.sizes()[-1])
            vars(probe).update(emit_late=lambda event: self.write(self.logs[0], event))
            probe.take_rank((0, RANKS))
        budget.on_modules([], placements)

    def sizes(self) -> list[int]:
        """Of each rank's log."""
        return [os.path.getsize(log.path) for log in self.logs]

    def train(self, steps: int) -> None:
        for number in range(self.steps + 1, self.steps + steps + 1):
            is_detailed = self._budget.details(Step(number, rows=self._rows))
            self.step(is_detailed, norms=number % self._budget.norms_stride == 0)

    def _training(self, detailed: bool) -> dict[str, Any]:
        digest = None if detailed else self._random.getrandbits(32)
        return super()._training(detailed) | {"gradients_digest": digest}
