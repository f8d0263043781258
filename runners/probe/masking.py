"""Takes tokens and passwords out of commands, URLs and configs before they are stored."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

MASK = "***"

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORDS = {
    *("passphrase", "secret", "secrets", "credential", "credentials", "authorization", "auth"),
    *("webhook", "dsn", "cookie", "sas"),
}
_KINDS_OF_KEY = {
    *("api", "access", "secret", "private", "auth", "account", "license", "encryption", "signing"),
    *("subscription", "wandb", "comet", "neptune", "clearml", "hf", "openai", "anthropic", "aws"),
}
_KINDS_OF_PASS = {"db", "database", "mysql", "redis", "smtp", "ftp", "proxy", "user", "admin"}
_RUN_TOGETHER = re.compile(rf"\w*passw(?:or)?ds?|(?:{'|'.join(_KINDS_OF_KEY)})(?:key|token)")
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
      | (?<!-)eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]{8,}
      | -----BEGIN[A-Z ]{1,20}PRIVATE\ KEY-----[^-]*(?:-[^-]+)*
    )""",
    re.VERBOSE,
)
_AFTER_PREFIX = re.compile(
    r"""(\bBearer\ + | (?i:authorization):\ *(?:Basic|[Tt]oken)\ + | hooks\.slack\.com/
      | /api/webhooks/ | [?&](?:sig|[\w-]{0,8}[Ss]ignature)= | \bwandb\ login\ +(?:--\w+\ +)?(?!-)
    )[\w./+=~%-]{8,}""",
    re.VERBOSE,
)
# A password may hold a slash, as one of AWS does; a port followed by a path is none.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:(?![0-9]*/)[^\s,\"']{1,256}|[^/\s]+)(?=@)")
_BARE_KEY = re.compile(r"[0-9a-f]{40}")  # W&B's, which only its place tells from a commit
_BEFORE_A_BARE_KEY = ("login", "--relogin", "--key")
_SHORTEST_SOUGHT = 8  # a shorter secret could be any word or number
# The name in `NAME=value`, `--name value`, `"name": value`, and a header's or YAML's `name: value`.
_NAME = re.compile(
    r"""(?<![\w.-])(?:([\w.-]+)= | (--[\w.-]+)\ +(?!-) | ([\w.-]+)["']:\ *)
      | (?:^|[{,"'])[ ]{0,32}([\w.-]+):\ +(?!\w+\ \*\*\*)""",
    re.VERBOSE | re.MULTILINE,
)
_VALUE = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|["']?[^\s&;,"'}]+""")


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


def secrets_in(value: Any) -> set[str]:
    """The texts that `mask` takes out, for whoever has to keep them out of other text too."""
    return {text for text in _taken(value, mask(value)) if len(text) >= _SHORTEST_SOUGHT}


def _taken(value: Any, masked: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _taken(item, masked[key])
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _taken(item, masked if masked == MASK else masked[index])
    elif isinstance(value, str) and value != masked:
        first, *between, last = masked.split(MASK)
        rest = value[len(first) : len(value) - len(last)]
        for kept in filter(None, between):
            secret, _, rest = rest.partition(kept)
            yield secret.strip("\"'")
        yield rest.strip("\"'")


@functools.lru_cache(maxsize=1024)
def _names_secret(name: str) -> bool:
    words: list[str] = ["", "", *(word.lower() for word in _WORDS.findall(name))]
    before, last = words[-2:]
    if last == "token":
        return before not in _TEXT_TOKENS
    if last in ("key", "keys", "tokens"):
        return before in _KINDS_OF_KEY
    if last in ("pass", "pwd"):
        return before in _KINDS_OF_PASS
    if _RUN_TOGETHER.fullmatch(last):
        return True
    return last in _SECRET_WORDS or (before, last) == ("webhook", "url")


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
    if isinstance(previous, str) and previous in _BEFORE_A_BARE_KEY and _BARE_KEY.match(argument):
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
        if name.start() >= done and _names_secret(name[name.lastindex or 0]):
            value = _VALUE.match(text, name.end())
            if value is not None:
                pieces += [text[done : value.start()], MASK]
                done = value.end()
    return "".join([*pieces, text[done:]])
