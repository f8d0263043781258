"""Other names that W&B scripts use, such as `wandb.sdk.wandb_run.Run` and `wandb.login`."""

from types import SimpleNamespace

from tracker import errors
from tracker.api import clips, figures, media, table
from tracker.api import plot as plot
from tracker.api.opening import generate_id
from tracker.api.run import Run
from tracker.api.session import finish
from tracker.api.warning import warn

Error = errors.Error
data_types = SimpleNamespace(
    **{name: getattr(media, name) for name in ("Histogram", "Html", "Image", "Media")},
    Audio=clips.Audio,
    Video=clips.Video,
    Plotly=figures.Plotly,
    Table=table.Table,
)
join = finish
util = SimpleNamespace(generate_id=generate_id)
wandb_run = SimpleNamespace(Run=Run)
sdk = wandb_sdk = SimpleNamespace(wandb_run=wandb_run, lib=SimpleNamespace(runid=util))


def login(*args: object, **options: object) -> bool:
    """There is no account to log in to; a key that is given is not kept."""
    return True


def termlog(string: object = "", *args: object, **options: object) -> None:
    warn(str(string))


termwarn = termerror = termlog
