"""The longer names by which scripts reach parts of W&B, as in `wandb.sdk.wandb_run.Run`."""

from types import SimpleNamespace

from tracker import errors
from tracker.analysis.phrases import printable
from tracker.api import media
from tracker.api.run import Run
from tracker.api.session import util
from tracker.runners.probe.log import warn

Error = errors.Error
data_types = media
wandb_run = SimpleNamespace(Run=Run)
sdk = wandb_sdk = SimpleNamespace(wandb_run=wandb_run, lib=SimpleNamespace(runid=util))


def termlog(string: object = "", *args: object, **options: object) -> None:
    warn(printable(str(string)))


termwarn = termerror = termlog
