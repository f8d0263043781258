"""The column names that mean something. In each list the better name comes first."""

import functools
import re
from collections.abc import Iterable, Sequence

STEP = (
    *("step", "globalstep", "trainerglobalstep", "trainglobalstep", "trainstep"),
    *("totaltimesteps", "timestepstotal", "numtimesteps", "timestep"),
    *("iteration", "iter", "trainingiteration", "episode"),
    *("steps", "timesteps", "totalsteps", "iterations", "updates", "update", "batch", "batchidx"),
    *("globalsteps", "currentsteps", "envsteps", "numupdates", "iternum", "itr"),
    *("epoch", "round", "epochs", "episodes"),
)
# These are as often a setting or a length, so they count as steps only where they rise.
MAYBE_STEP = frozenset(
    {"steps", "timesteps", "totalsteps", "iterations", "updates", "update", "batch"}
    | {"epochs", "episodes", "timestep", "globalsteps", "currentsteps", "envsteps", "numupdates"}
)
EPOCH = ("epoch", "episode", "round")  # another counter may restart in each
TIME = ("timestamp", "walltime", "datetime", "date", "time", "createdat", "created")
KEY = ("key", "metric", "metricname", "metrickey", "tag", "variable", "name")
VALUE = ("value", "metricvalue")
RUN_ID = ("runid", "runuuid")
RUN_NAME = ("runname", "run")
STATE = ("state", "status")
TRIAL = ("name", "experiment", "model", "modelname", "method", "trial", "trialid", "fold", "seed")
SERIES = (
    *("split", "phase", "mode", "stage", "set", "subset", "dataset", "task"),
    *("layer", "class", "rank", "worker", "gpu"),
)
KNOWN = frozenset(STEP + TIME + KEY + VALUE + RUN_ID + RUN_NAME)


@functools.lru_cache(4096)
def bare(column: str) -> str:
    """`Wall time`, `wall_time` and `WallTime` are one name."""
    return re.sub(r"[\s_./#-]+", "", column).casefold()


def all_of(names: Sequence[str], columns: Iterable[str]) -> list[str]:
    return sorted((c for c in columns if bare(c) in names), key=lambda c: names.index(bare(c)))


def may_be_label(column: str) -> bool:
    """Whether `007` in it may be a name."""
    return bare(column) in RUN_ID + RUN_NAME + KEY


def first_of(names: Sequence[str], columns: Iterable[str]) -> str | None:
    return next(iter(all_of(names, columns)), None)


def counter(column: str) -> str | None:
    """The name in STEP that a column has, perhaps in a section, as in `time/total_timesteps`."""
    return next((n for n in (bare(column), bare(column.rpartition("/")[2])) if n in STEP), None)


def is_counter(column: str) -> bool:
    """Whether the name alone shows a counter: `time/step` may be a duration."""
    name = counter(column)
    if name is None or name in MAYBE_STEP:
        return False
    return name == bare(column) or name not in ("step", "iter", "iteration", "epoch")
