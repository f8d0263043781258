"""What a buffer is for, as far as its name and its module's tell."""

import re
from enum import Enum, auto

from tracker.runners.probe.events import BufferRow


class Role(Enum):
    PER_RANK = auto()  # a cache, a recurrent state, a metric, or a batch norm's statistics
    SHARED = auto()  # a codebook, a queue, a router's bias, or a normaliser's statistics
    MASK = auto()  # shared as in pruning, or per rank as in dropout
    FIXED = auto()  # a frozen norm's statistics or rotary frequencies: per rank only if updated
    UNKNOWN = auto()


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b({words.replace(' ', '|')})(e?s)?\b")


_NORM = _any_of(r"batch\s?(re)?norm instance\s?norm a?bn")
_FREQUENCIES = _any_of(r"inv\sfreq")
_OWN_MODULE = _any_of("metric meter accuracy monitor rope rotary cache replay")
_OWN = _any_of("cached? rank local shard kv rope rotary cos sin noise epsilon seed rng")
_OF_THE_BATCH = _any_of(
    "state hidden cell carry carried prev previous last past context history trace mem membrane "
    "potential h c hx cx position"
)
_COUNTER = _any_of(
    "count counter usage used seen total sum correct loss acc accuracy best hist histogram num n "
    "step token sample ptr pointer index time"
)
_SHARED = _any_of(
    "codebook code embed embedding cent(er|re) centroid prototype queue bank bias proj projection "
    r"weight\s[uv]"
)
_STATISTIC = _any_of(r"mean avg mu var variance std sigma rms scale shift min max amax zero\spoint")
_NORMALISER = re.compile("norm|scal|standard|whiten|observer|quant")


def role_of(row: BufferRow) -> Role:
    path, _, attribute = row.name.rpartition(".")
    own, module = _words(attribute), _words(f"{row.module} {path.rpartition('.')[2]}")
    if _NORM.search(module) or _FREQUENCIES.search(own):
        return Role.FIXED if row.feeds_output else Role.PER_RANK
    if _OWN_MODULE.search(module) or _OWN.search(own):
        return Role.PER_RANK
    if _COUNTER.search(own) and not row.feeds_output:
        return Role.PER_RANK
    if "mask" in own:
        return Role.MASK
    is_applied = row.feeds_output or _NORMALISER.search(module)
    if _SHARED.search(own) or (_STATISTIC.search(own) and is_applied):
        return Role.SHARED
    return Role.PER_RANK if _OF_THE_BATCH.search(own) else Role.UNKNOWN


def _words(name: str) -> str:
    """`batch norm d` for `BatchNorm2d`."""
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
