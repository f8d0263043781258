"""Takes tokens and passwords out of whatever is stored.

A secret is known by its form (`hf_…`), its place (a URL's login), the name that it is given under,
or because this process has met it under such a name before.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

from . import events
from .record import Record
from .secret_names import (
    STEMS,
    holds_only_secrets,
    is_generated,
    is_password,
    is_secret,
    may_hold_secret,
)

MASK = "***"

AnyEvent = TypeVar("AnyEvent", bound=events.Event)
AnyRecord = TypeVar("AnyRecord", bound=Record)
T = TypeVar("T")

# A job may print at every step, so each slow pattern runs only on text that a quick test lets by.
_TOKEN_START = re.compile(  # a pattern that begins with letters is sought several times faster
    r"(?:hf_|api_org_|g(?:h[pousr]_|sk_|ithub_pat_|lpat-)|r(?:8|k_live)_|n(?:pm_|vapi-)"
    r"|sk(?:_live_|-)|x(?:ox.|ai)-|pypi-|A(?:KIA|SIA|Iza)|ya29\.|wandb_v1_|dapi|eyJ)[\w-]{8}"
)
_BEFORE_A_PREFIX = (
    *("bearer", "authorization", "hooks.slack", "webhooks/", "telegram", "sig=", "signature="),
    *("wandb login", "/hook/", "/webhook", "hc-ping.com", "ntfy.sh"),
)
_TOKEN_FORMATS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|gsk|r8|npm|[sr]k_live)_[A-Za-z0-9]{20,} | github_pat_\w{20,}
      | glpat-[\w-]{16,} | sk-(?:proj|ant|or|svcacct|admin)-[\w-]{16,} | sk-[A-Za-z0-9]{20,}
      | xox[abeprs]-[\w-]{10,} | (?:nvapi|pypi|xai)-(?=[\w-]{0,40}[A-Z])[\w-]{40,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | (?:AIza|ya29\.)[\w-]{30,} | wandb_v1_\w{20,} | dapi[0-9a-f]{32}
      | (?<!-)eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]{8,}
    )""",
    re.VERBOSE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN[A-Z ]{1,20}PRIVATE KEY-----[^-]*(?:-[^-]+)*")
_AFTER_PREFIX = re.compile(
    r"""(\bBearer\ +(?![a-z]{1,15}\b(?![\w./+=~%-]))
      | (?i:authorization)["']?:\ *["']?(?:Basic|Bearer|[Tt]oken)\ + | hooks\.slack\.com/
      | /api/webhooks/ | api\.telegram\.org/bot | [?&](?:sig|[\w-]{0,8}[Ss]ignature)=
      | /bot/v2/hook/ | /webhook/send\?key= | /webhookb2/[\w-]{0,40}@? | hc-ping\.com/ | ntfy\.sh/
      | \bwandb\ login\ +(?:--\w+\ +)?(?=[\w-]{20})(?!-)
    )[\w./+=~%:-]{8,}""",
    re.VERBOSE,
)
# A password may hold a slash, as one of AWS does; a port followed by a path is none.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:(?![0-9]*/)[^\s,\"']{1,256}|[^/\s,\"']+)(?=@)")
_VARIABLE_LOGIN = re.compile(
    r"(?:(?:[a-z0-9-]{0,15}|\$?\{[\w.]+}|\$[A-Z_]+):)?(?:\$?\{[\w.]+}|\$[A-Z_]+)"
)
_BARE_KEY = re.compile(r"[0-9a-f]{40}")  # W&B's, which only its place tells from a commit
_BEFORE_A_BARE_KEY = ("login", "--relogin")
_MIN_KNOWN_LENGTH = 8  # a shorter secret could be any word or number
_NAME = re.compile(
    r"""(?<![\w.-])(?:
        (?P<flag>--[\w.-]+)(?:\ +|["'],\ *)(?!["']?--)  # --name value, and in a printed list
      | (?P<name>[\w.-]+)(?:
            (?:["']\]?)?\ {0,32}=\ ?(?!=)               # NAME=value, os.environ["NAME"] = value
          | ["']:\ *                                    # "name": value
          | (?P<colon>\ {0,32}:\ +)(?!\w+\ \*\*\*)      # YAML, a header, or a sentence
          | \ \.{3,}\ +                                 # Megatron's table of arguments
        )
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\[["'][^]\n]*]|["']?[^\s&;,"'})]+""")
_REST_OF_LINE = re.compile(r"[^\n,}]+")
_MAX_VALUE_LENGTH = 200  # characters of a value
# A traceback shows source lines, in which a value is often an expression.
_CODE = re.compile(r"(?:self|args|cfg|config|opts?|os)\.\w|[a-z_][a-z_.]*[(\[]|\{")


def masked(event: AnyEvent) -> AnyEvent:
    """The event as a log may hold it. One that has text is copied, not changed."""
    if event.TYPE in MASKERS:
        event = _copy(event)
        MASKERS[event.TYPE](event)
    return event


def _mask_update(event: events.UpdateEvent) -> None:
    config = mask(event.config)
    _known.add(event.config, config)  # first, since the other fields may repeat its secrets
    event.config = _known.hidden(config, printed=False)
    event.name, event.command = _setting(event.name), _setting(event.command)
    event.project, event.group = _setting(event.project), _setting(event.group)
    event.tags, event.add_tags = _setting(event.tags), _setting(event.add_tags)
    event.remove_tags = _setting(event.remove_tags)
    event.notes, event.summary = mask_printed(event.notes), mask_printed(event.summary)
    event.provenance = mask(_known.hidden(event.provenance, printed=False))


def _mask_console(event: events.ConsoleEvent) -> None:
    event.lines = mask_printed(event.lines)


def _mask_media(event: events.MediaEvent) -> None:
    is_named_secret = is_secret(event.key, event.text, printed=True)
    event.text = MASK if is_named_secret else mask_printed(event.text)
    event.caption = mask_printed(event.caption)
    if event.rows:  # by column, since its name may tell that it holds secrets
        named = (dict(zip(event.columns or (), row)) for row in event.rows)
        event.rows = [list(mask_printed(cells).values()) for cells in named]


def _mask_exception(event: events.ExceptionEvent) -> None:
    event.message, event.traceback = mask_printed(event.message), mask_printed(event.traceback)


def _mask_stall(event: events.StallEvent) -> None:
    event.handling = mask_printed(event.handling)
    event.stack = event.stack and [_copy(frame) for frame in event.stack]
    for frame in event.stack:
        frame.file, frame.code = mask_printed(frame.file), mask_printed(frame.code)
        frame.function = mask_printed(frame.function)


def _mask_failure(event: events.InstrumentFailedEvent) -> None:
    event.reason, event.traceback = mask_printed(event.reason), mask_printed(event.traceback)


def _mask_warning(event: events.WarningEvent) -> None:
    event.message = mask_printed(event.message)


def _mask_checkpoint(event: events.CheckpointEvent) -> None:
    event.path = mask_printed(event.path)


# The events that hold the job's or a person's own words.
MASKERS: dict[str, Callable[[Any], None]] = {
    events.RunEvent.TYPE: _mask_update,
    events.UpdateEvent.TYPE: _mask_update,
    events.ConsoleEvent.TYPE: _mask_console,
    events.MediaEvent.TYPE: _mask_media,
    events.ExceptionEvent.TYPE: _mask_exception,
    events.StallEvent.TYPE: _mask_stall,
    events.InstrumentFailedEvent.TYPE: _mask_failure,
    events.WarningEvent.TYPE: _mask_warning,
    events.SavedEvent.TYPE: _mask_checkpoint,
    events.LoadedEvent.TYPE: _mask_checkpoint,
}


def _copy(record: AnyRecord) -> AnyRecord:
    return type(record)(**vars(record))  # `copy.copy` is slow, and a job prints often


def _setting(value: T) -> T:
    hidden: T = value and _known.hidden(mask(value), printed=False)
    return hidden


def mask(value: Any) -> Any:
    """A copy of a string, a command (a list) or a config (a dict), with its secrets as `***`."""
    return _masked(value, printed=False)


def mask_printed(value: T) -> T:
    """As `mask`, for running text. Call it before cutting a text, which could halve a secret."""
    hidden: T = value and _masked(_known.hidden(value, printed=True), printed=True)
    return hidden


def is_masked(value: Any) -> bool:
    """Whether a stored setting has lost a secret, and is not just text with stars in it."""
    if isinstance(value, (dict, list)):
        return any(map(is_masked, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str) or MASK not in value:
        return False
    return value == MASK or mask(value.replace(MASK, "made:Up0123456789madeUp")) == value


def remember(settings: Any) -> None:
    """Keep the secrets among these out of all later text too: scripts print their settings."""
    _known.add(settings, mask(settings))


class _KnownSecrets:
    """The secrets in this process's arguments, environment and settings."""

    def __init__(self) -> None:
        self._secrets: list[str] = []
        self._environment: Any = None

    def add(self, settings: Any, stored: Any) -> None:
        found = {text for text in _removed(settings, stored) if len(text) >= _MIN_KNOWN_LENGTH}
        found.discard("password")  # a common one, and the name by which others are found
        if found:
            self._secrets = sorted({*self._secrets, *found}, key=len, reverse=True)

    def hidden(self, value: Any, printed: bool) -> Any:
        # `load_dotenv` adds to the environment. Comparing the undecoded one takes a microsecond.
        environment = getattr(os.environ, "_data", os.environ)
        if environment != self._environment:
            self._environment = copy = environment.copy()
            variables = {os.fsdecode(name): os.fsdecode(text) for name, text in copy.items()}
            remember([variables, getattr(sys, "argv", ())])
        # Where a password is `postgres`, another setting with that value is still itself.
        sought = self._secrets if printed else [one for one in self._secrets if not one.isalpha()]
        return _without(value, sought) if sought else value


_known = _KnownSecrets()


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    elif isinstance(value, dict):
        return {key: _without(item, secrets) for key, item in value.items()}
    elif isinstance(value, (list, tuple)):
        return [_without(item, secrets) for item in value]
    return value


def _removed(value: Any, stored: Any) -> Iterator[str]:
    """The texts that masking took out of `value` to give `stored`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _removed(item, stored if stored == MASK else stored[key])
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _removed(item, stored if stored == MASK else stored[index])
    elif isinstance(value, str) and value != stored and MASK not in value:
        first, *between, last = stored.split(MASK)
        rest = value[len(first) : len(value) - len(last)]
        for kept in [*filter(None, between), None]:
            secret, _, rest = rest.partition(kept) if kept else (rest, "", "")
            yield secret.strip("\"'")
            yield from (url for url in secret.split() if "://" in url)  # one of several
            if f"://{secret}@" in value:  # the password may be printed without its user
                yield secret.partition(":")[2]


def _masked(value: Any, printed: bool) -> Any:
    if isinstance(value, str):
        return _masked_text(value, printed)
    if isinstance(value, dict):
        return {key: _masked_setting(str(key), item, printed) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        if printed:
            return [_masked(item, printed) for item in value]
        return [_masked_argument(*pair) for pair in zip([None, *value], value)]
    return value


def _masked_setting(name: str, value: Any, printed: bool) -> Any:
    if printed and type(value) is float:  # a summary has thousands, and judging a name is slow
        return value
    if may_hold_secret(name):
        if isinstance(value, dict) and holds_only_secrets(name):
            return _all_masked(value)
        items = value if isinstance(value, (list, tuple)) else [value]
        # A logged number is a measurement, whatever it is called.
        judged = (item for item in items if isinstance(item, str) or not printed)
        if any(is_secret(name, item, printed) for item in judged):
            return MASK
    return _masked(value, printed)


def _all_masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _all_masked(item) for key, item in value.items()}
    return value if value is None or value == "" or isinstance(value, bool) else MASK


def _masked_argument(previous: Any, argument: Any) -> Any:
    if not isinstance(argument, str):
        return mask(argument)
    if isinstance(previous, str) and not argument.startswith("--"):
        if re.fullmatch(r"--?[\w.-]+", previous) and is_secret(previous, argument):
            return MASK
        if previous in _BEFORE_A_BARE_KEY and _BARE_KEY.match(argument):
            return MASK
    name, equals, value = argument.partition("=")
    # In `bash -c "KEY=1 python train.py"` the value ends at the space; after a flag it does not.
    is_whole = name.startswith("-") or " " not in value or is_password(name)
    if equals and is_whole and re.fullmatch(r"[\w.+-]+", name) and is_secret(name, value):
        return f"{name}={MASK}"
    return _masked_text(argument, printed=False)


def mask_unnamed(text: str) -> str:
    """Takes out the secrets that need no name beside them, except for private keys."""
    return _masked_by_form(_known.hidden(text, printed=False))


def _masked_by_form(text: str) -> str:
    if _TOKEN_START.search(text):
        text = _TOKEN_FORMATS.sub(MASK, text)
    if any(map(text.lower().__contains__, _BEFORE_A_PREFIX)):
        text = _AFTER_PREFIX.sub(rf"\1{MASK}", text)
    return _URL_LOGIN.sub(_masked_login, text) if "@" in text and "://" in text else text


def _masked_text(text: str, printed: bool) -> str:
    text = _masked_by_form(_PRIVATE_KEY.sub(MASK, text) if "-----" in text else text)
    if not any(map(text.lower().__contains__, STEMS)):
        return text
    pieces, done = [], 0
    for found in _NAME.finditer(text):
        if found.start() >= done and (end := _end_of_secret(found, printed)):
            pieces += [text[done : found.end()], MASK]
            done = end
    return "".join([*pieces, text[done:]])


def _masked_login(login: re.Match[str]) -> str:
    """With no password it is a token over HTTP, and elsewhere a user or Azure's container."""
    over_http = login.string.endswith(("http://", "https://"), 0, login.start())
    is_kept = login[0] == "git" or not (":" in login[0] or over_http or is_generated(login[0]))
    return login[0] if is_kept or _VARIABLE_LOGIN.fullmatch(login[0]) else MASK


def _end_of_secret(found: re.Match[str], printed: bool) -> int | None:
    """Of the value that follows a name in a text, if it is a secret."""
    text, name = found.string, found["flag"] or found["name"]
    start, pattern = found.end(), _VALUE
    if not may_hold_secret(name):
        return None
    if found["colon"]:
        before = text[max(0, found.start() - 32) : found.start()].rstrip(" ")[-1:]
        printed = printed or before not in "\n{,\"'"
        if before in "\n" and is_password(name) and not text.startswith(("'", '"'), start):
            pattern = _REST_OF_LINE
    if not (value := pattern.match(text, start, start + _MAX_VALUE_LENGTH)):
        return None
    given = value[0].strip("[]\"'") if value[0][1:2] in ("'", '"') else value[0].strip("\"'")
    if given == MASK or (printed and (_CODE.match(value[0]) or value[0] == name)):
        return None
    if not is_secret(name, given, printed and not found["flag"]):
        return None
    return (pattern.match(text, start) or value).end()
