"""Takes tokens and passwords out of commands, URLs and configs before they are stored."""

from __future__ import annotations

import re
from typing import Any

MASK = "***"

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORDS = {
    *("password", "passwd", "passphrase", "secret", "secrets", "credential", "credentials"),
    *("apikey", "authtoken", "authorization", "auth", "webhook", "dsn", "pgpassword"),
}
_KINDS_OF_KEY = {"api", "access", "secret", "private", "auth", "account", "license", "wandb"}
# To a language model a token is a piece of text: `pad_token` and `max_token` are no secrets.
_TEXT_TOKENS = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "class"),
    *("max", "min", "num", "per", "first", "last", "next", "image", "video", "audio", "prefix"),
    *("suffix", "eot", "eod", "blank", "padding", "placeholder", "initializer", "delimiter"),
}
_ISSUED = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        hf_[A-Za-z0-9]{20,} | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,} | glpat-[\w-]{16,}
      | sk-(?:proj|ant)-[\w-]{16,} | sk-[A-Za-z0-9]{20,} | xox[abeprs]-[\w-]{10,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | wandb_v1_\w{20,}
      | eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]{8,}
    )""",
    re.VERBOSE,
)
_AFTER_PREFIX = re.compile(r"(\bBearer +|hooks\.slack\.com/|/api/webhooks/)[\w./+=~-]{8,}")
_URL_LOGIN = re.compile(r"(?<=://)([^/\s:@]*:)?([^/\s]+)(?=@)")
# The name in `NAME=value`, `--name value` and `"name": value`.
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)=|(--[\w.-]+) +(?!-)|([\w.-]+)["']: *)""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|[^\s&;,"'}]+""")


def mask(value: Any) -> Any:
    """A copy of a string, a command (a list) or a config (a dict), with its secrets as `***`."""
    if isinstance(value, str):
        return _mask_text(value)
    if isinstance(value, dict):
        return {
            key: _hide(item) if _names_secret(str(key)) else mask(item)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_mask_argument(*pair) for pair in zip([None, *value], value)]
    return value


def _names_secret(name: str) -> bool:
    *before, last = ["", "", *(word.lower() for word in _WORDS.findall(name))]
    if last == "token":
        return before[-1] not in _TEXT_TOKENS
    if last == "key":
        return before[-1] in _KINDS_OF_KEY
    return last in _SECRET_WORDS or (before[-1], last) == ("webhook", "url")


def _hide(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _hide(item) for key, item in value.items()}
    return value if value is None or value == "" or isinstance(value, bool) else MASK


def _mask_argument(previous: Any, argument: Any) -> Any:
    if not isinstance(argument, str):
        return mask(argument)
    name, equals, _ = argument.partition("=")
    if _is_secret_flag(previous) and not argument.startswith("--"):
        return MASK
    if equals and re.fullmatch(r"[\w.+-]+", name) and _names_secret(name):
        return f"{name}={MASK}"
    return _mask_text(argument)


def _is_secret_flag(argument: Any) -> bool:
    is_flag = isinstance(argument, str) and re.fullmatch(r"--?[\w.-]+", argument)
    return bool(is_flag) and _names_secret(argument)


def _mask_text(text: str) -> str:
    text = _AFTER_PREFIX.sub(rf"\1{MASK}", _ISSUED.sub(MASK, text))
    text = _URL_LOGIN.sub(lambda login: login[0] if login[0] == "git" else MASK, text)
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        if name.start() >= done and _names_secret(name[1] or name[2] or name[3]):
            value = _VALUE.match(text, name.end())
            if value is not None:
                pieces += [text[done : value.start()], MASK]
                done = value.end()
    return "".join([*pieces, text[done:]])
