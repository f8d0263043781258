"""Records many runs of the reference trainer on one set of ranks, whose start costs the most.

Its argument is a JSON file that gives the recipe for each run's folder.
"""

import gc
import json
import sys
from pathlib import Path

from tracker.runners.probe import startup
from tracker.runners.reference.distributed import process_group
from tracker.runners.reference.recipe import Recipe
from tracker.runners.reference.training import train


def main(plan: dict[str, dict[str, object]]) -> None:
    with process_group():
        probe = startup.install(next(iter(plan)))
        for folder, settings in plan.items():
            probe.move_to(folder)
            train(Recipe(**settings))  # type: ignore[arg-type]
            gc.collect()  # or the probe would find the last run's model
            gc.freeze()
        probe.move_to(None)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
