"""Decides from a setting's name and its value, taken together, whether it is a secret.

The name alone will not do: to a model a token is a piece of text and a key names a tensor, so
`d_token=192` and `--key loss` are hyperparameters while `--key 9fK2xQ71mZp4` is none.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import Any


class _Name(enum.IntEnum):
    """By how much it takes for a value under such a name to count as a secret."""

    ADDRESS = -1  # `notify`: only a URL, which lets anyone post
    ORDINARY = 0
    RELATED = 1  # `label_key`, `token_mixer`: only a value that a generator has made
    KEY = 2  # `key`, `foo_key`: also one with letters and several digits
    TOKEN = 3  # `foo_token`: also one that is too long for a piece of text
    BARE = 4  # `token`, `pass`: as the next in a setting, as the last in running text
    CREDENTIAL = 5  # `api_key`: any text
    PASSWORD = 6  # any number too


# Each name that may hold a secret has one of these in it.
STEMS = (
    *("token", "key", "pass", "pw", "pat", "secret", "cred", "auth", "webhook", "dsn", "cookie"),
    *("sas", "notify"),
)

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ISSUERS = {
    *("api", "access", "secret", "private", "auth", "oauth", "account", "license", "encryption"),
    *("signing", "subscription", "bearer", "refresh", "security", "hub", "hf", "huggingface"),
    *("wandb", "comet", "neptune", "clearml", "mlflow", "swanlab", "openai", "anthropic", "groq"),
    *("gemini", "google", "cohere", "openrouter", "replicate", "kaggle", "ngc", "aws", "azure"),
    *("gcp", "minio", "github", "gitlab", "gh", "git", "slack", "discord", "telegram", "bot"),
    *("databricks", "vault", "pypi", "jupyter", "jwt", "ssh"),
}
_LOGINS = {"db", "database", "mysql", "pg", "redis", "smtp", "ftp", "proxy", "user", "admin"}
_AMBIGUOUS = {"token", "tokens", "key", "keys", "pass", "pwd", "pw", "pat"}
_CREDENTIALS = {
    *("secret", "secrets", "credential", "credentials", "creds", "authorization", "auth"),
    *("webhook", "dsn", "cookie", "sas"),
}
_PASSWORD = re.compile(r"\w*pass(?:w(?:or)?ds?|phrase)")
_RUN_TOGETHER = re.compile(rf"({'|'.join(sorted(_ISSUERS))})(key|token|secret)")
# Before an ambiguous word, these make it the model's or the data's.
_OF_THE_MODEL = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "class"),
    *("first", "last", "next", "image", "video", "audio", "prefix", "suffix", "placeholder"),
    *("instance", "initializer", "label", "text", "input", "output", "target", "data", "dataset"),
    *("model", "metric", "loss", "sort", "monitor", "feature", "state", "checkpoint", "column"),
}
_COUNTS = {"n", "num", "max", "min", "per", "use", "no", "has", "is"}
# A name that ends in one of these tells of a secret, and does not hold it.
_ABOUT = {
    *("file", "path", "dir", "name", "env", "var", "type", "size", "len", "length", "dim", "count"),
    *("method", "mode", "policy", "format", "field", "column", "header", "endpoint", "ids"),
}
_PUBLIC = {"cache", "public", "hash"}

_NUMBER = re.compile(r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_NOTHING = {"", "true", "false", "none", "null", "yes", "no", "???"}
_PASSES = {"forward", "backward", "both", "train", "eval", "test", "first", "second", "all"}
# `$HF_TOKEN`, `${oc.env:KEY}`, `<your token>`, `<|endoftext|>`, `[MASK]`
_PLACEHOLDER = re.compile(r"\$[A-Z_]+|\$\{.*|<.*>|\[[A-Z_]+\]")
_PATH = re.compile(r"(?:~|\.{0,2})/[\w./-]*|[\w./-]+\.(?:json|pem|txt|ya?ml|pt|tar|csv|parquet)")
_PIECES = re.compile(r"[A-Za-z0-9+]{12,}")
_RUNS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LONG_TOKEN = re.compile(r"(?![a-z]+_[a-z_]+$)[\w.:+/=~-]{16,}")  # but no `words_like_these`
_MAX_COUNT_DIGITS = 8


def may_hold_secret(name: str) -> bool:
    return _kind(name) is not _Name.ORDINARY


def holds_only_secrets(name: str) -> bool:
    """Of a dict, whatever its own keys are."""
    return name.lower().endswith(("secrets", "credentials", "passwords", "keys", "tokens")) and (
        _kind(name) >= _Name.CREDENTIAL
    )


def is_password(name: str) -> bool:
    return _kind(name) is _Name.PASSWORD


def is_secret(name: str, value: Any, printed: bool = False) -> bool:
    """`printed`: the pair was found in running text, where `token: the` is a model's output."""
    kind = _kind(name)
    if kind is _Name.ORDINARY or type(value) not in (str, int):
        return False
    text = str(value).strip()
    if text.lower() in _NOTHING or _PLACEHOLDER.fullmatch(text):
        return False
    if kind is _Name.ADDRESS:
        return "://" in text
    if _NUMBER.fullmatch(text):
        if kind is _Name.PASSWORD:
            return text.isdigit() and (len(text) > 3 or not printed)
        return kind is _Name.CREDENTIAL and text.isdigit() and len(text) > _MAX_COUNT_DIGITS
    if kind is _Name.PASSWORD or is_generated(text):
        return name != "PWD"
    if _PATH.fullmatch(text):
        return False
    if kind is _Name.CREDENTIAL or (kind is _Name.BARE and not printed):
        return text not in _PASSES
    if " " in text or not text.isascii():
        return False
    if kind >= _Name.TOKEN and _LONG_TOKEN.fullmatch(text):
        return True
    return kind >= _Name.KEY and any(
        not piece.isdigit() and sum(map(str.isdigit, piece)) >= 3 for piece in _PIECES.findall(text)
    )


def is_generated(text: str) -> bool:
    """Hex, base64 or a UUID: letters, cases and digits take turns too often for words."""
    if sum(map(str.isupper, text)) * 6 > len(text):  # its slashes are base64's, not a path's
        text = text.replace("/", "")
    return bool(_UUID.fullmatch(text)) or any(
        len(piece) >= 20 and len(_RUNS.findall(piece)) * 3 > len(piece)
        for piece in _PIECES.findall(text)
    )


@functools.lru_cache(maxsize=4096)
def _kind(name: str) -> _Name:
    words: list[str] = []
    for word in map(str.lower, _WORDS.findall(name)):
        joined = _RUN_TOGETHER.fullmatch(word)
        words += joined.groups() if joined else [word]
    if words[-2:] in (["webhook", "url"], ["notify", "url"]):
        words.pop()
    if words[-1:] == ["notify"]:
        return _Name.ADDRESS
    if not words or words[-1] in _ABOUT:
        return _Name.ORDINARY
    pairs = zip(["", *words], words, [*words[1:], ""])
    own = _kind(name.rpartition(".")[2]) if "." in name else _Name.ORDINARY  # as in `model.token`
    return max(own, *(_kind_of_word(*pair) for pair in pairs))


def _kind_of_word(before: str, word: str, after: str) -> _Name:
    if _PASSWORD.fullmatch(word) or (word in ("pass", "pwd", "pw") and before in _LOGINS):
        return _Name.KEY if before in _COUNTS else _Name.CREDENTIAL if after else _Name.PASSWORD
    if word in _CREDENTIALS:
        return _Name.KEY if after or before in _COUNTS else _Name.CREDENTIAL
    if word not in _AMBIGUOUS or before in _PUBLIC:
        return _Name.ORDINARY
    if before in _ISSUERS or (after in _ISSUERS and not before):
        return _Name.CREDENTIAL
    if before in _OF_THE_MODEL or before in _COUNTS or (after and not before):
        return _Name.RELATED
    if after or word.startswith("key"):
        return _Name.KEY
    return _Name.TOKEN if before or word in ("tokens", "pw", "pat") else _Name.BARE
