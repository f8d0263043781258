"""Says which files are a job's code, and reads them within the limits."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...events import SourceFile
from ...secret_names import is_secret
from ...stacks import is_own
from .source_masking import TooSlow, mask_source

MAX_FILE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 8 << 20  # of a process's files; and again of the uncommitted diff
MAX_FILES = 5_000
_MAX_JSON_BYTES = 128 << 10  # a larger one is data

SCRIPTS = (".py", ".sh", ".bash", ".sbatch", ".slurm")
_CONFIGS = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".args")
_DATA = (".csv", ".tsv", ".jsonl", ".ndjson", ".log", ".fasta", ".arff", ".svg")
_DATA_FLAG = re.compile(
    r"(?!.*(?:conf|cfg|param|arg|recipe|setting))(?:.*[\W_])?"
    r"(?:data|dataset|train|val|valid|validation|dev|test|eval|in|input|out|output|results?|vocab"
    r"|ann|annotations?|labels?|prompts?|manifest)(?:[_.-](?:files?|paths?|json|set))?"
)
_SECRET_FILE = re.compile(
    r"""(?:^|/)(?:
        \.env(?:rc|[._-][^/]*)? | [^/]*\.env | [._]netrc
      | \.(?:pypirc|npmrc|pgpass|htpasswd|s3cfg|boto)
      | id_(?:rsa|dsa|ecdsa|ed25519)[^/]* | kubeconfig | rclone\.conf | kaggle\.json
      | [^/]*\.(?:pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|gpg|asc|tfvars|tfstate)
      | [^/]*(?:secrets?|credentials?|passwords?|api[_-]?keys?)(?:\.[^/]*)?
      | \.(?:ssh|aws|gnupg|kube|azure|secrets)/.*
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
# Google's service accounts, and the connection file on a Jupyter kernel's command line.
_SECRET_JSON = re.compile(rb'"(?:private_key|signature_scheme)"\s*:')
_NO = ("false", "f", "no", "n", "off", "0")
_DECLINING = re.compile(r"save_code(?!\W+[Tt]rue)|disable_code|WANDB_(?:DISABLE|SAVE)_CODE")
OTHERS = "…"  # in place of a path: the files that are not even listed
SECRET, TOO_LARGE = "it holds secrets", f"it is over {MAX_FILE_BYTES >> 20} MiB"
UNREAD, TOO_MANY = "it could not be read", f"only {MAX_FILES:,} files are listed"
TOO_SLOW = "so much of it looks like secrets that masking it would take too long"
NO_ROOM = f"the limit of {MAX_TOTAL_BYTES >> 20} MiB in all was reached"


class Content(NamedTuple):
    """A file as it was read. With a `refusal`, it is not to be recorded."""

    data: bytes = b""
    refusal: str | None = None
    modified: float = 0.0


def read(path: str) -> Content | None:
    """None unless it is a file: reading a pipe would take the job's input."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        if holds_secrets(path) or holds_secrets(os.path.realpath(path)):
            return Content(refusal=SECRET)
        with open(path, "rb") as file:
            return judged(path, file.read(MAX_FILE_BYTES + 1))._replace(modified=status.st_mtime)
    except PermissionError:
        return Content(refusal=UNREAD)
    except (OSError, ValueError):
        return None


def judged(path: str, data: bytes) -> Content:
    is_json = path.endswith(".json")
    if is_json and _SECRET_JSON.search(data):
        return Content(refusal=SECRET)
    if b"\0" in data:
        return Content(refusal="it is not text")
    is_records = is_json and (data.lstrip()[:1] == b"[" or re.search(rb"}\r?\n\{", data))
    if path.endswith(_DATA) or is_records or (is_json and len(data) > _MAX_JSON_BYTES):
        return Content(refusal="it is data")
    return Content(refusal=TOO_LARGE) if len(data) > MAX_FILE_BYTES else Content(data)


def holds_secrets(path: str) -> bool:
    """By its name. `auth.py` and `token.py` are programs, and `token.txt` is a token."""
    stem, suffix = os.path.splitext(os.path.basename(path))
    is_named_so = suffix in ("", ".txt") and is_secret(stem, "word")
    return is_named_so or bool(_SECRET_FILE.search(path))


def is_declined() -> bool:
    """By W&B's variables."""
    disable, save = (os.environ.get(f"WANDB_{n}_CODE", "").lower() for n in ("DISABLE", "SAVE"))
    return disable in ("true", "t", "yes", "y", "on", "1") or save in _NO


def may_decline(files: Iterable[SourceFile]) -> bool:
    """Whether a job that did not reach its `init` might have said no there."""
    return any(_DECLINING.search(file.text or "") for file in files)


def source_file(path: str, role: str, content: Content) -> SourceFile:
    data, refusal = content.data, content.refusal
    if path.endswith(".ipynb") and not refusal:  # its outputs are no code, and may show anything
        try:
            cells = [one for one in json.loads(data)["cells"] if one["cell_type"] == "code"]
            path, data = f"{path}.py", as_script(["".join(one["source"]) for one in cells])
        except (ValueError, LookupError, TypeError):
            refusal = "it is no notebook"
    if refusal:
        return SourceFile(path=path, role=role, note=refusal)
    try:
        text = mask_source(path, data.decode(errors="replace"))
    except TooSlow:
        return SourceFile(path=path, role=role, note=TOO_SLOW)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return SourceFile(path=path, role=role, digest=digest, text=text)


def as_script(cells: Sequence[str]) -> bytes:
    return "".join(f"# %%\n{cell.rstrip()}\n" for cell in cells if cell).encode(errors="replace")


def named_files(command: Sequence[str]) -> Iterator[str]:
    """The words of a command that may be scripts or config files, as absolute paths."""
    flag = ""
    for argument in command:
        for word in dict.fromkeys([argument, *argument.split()]):  # `bash -c` gets a whole command
            name, equals, value = word.rpartition("=")
            flag = name if equals else word if word.startswith("-") else flag
            if value.endswith(SCRIPTS) or _is_config(flag, value):
                yield os.path.abspath(os.path.expanduser(value.lstrip("@")))
            flag = "" if equals else flag


def _is_config(flag: str, value: str) -> bool:
    if not (value.endswith(_CONFIGS) or value.startswith("@")):  # argparse's file of arguments
        return False
    about = re.sub(r"[_-](?:file|path|json)$", "", flag)
    is_data = value.endswith(".json") and _DATA_FLAG.fullmatch(flag.lower())
    return not (is_data or is_secret(about, "word") or about.endswith("key"))


def of_command(command: Sequence[str]) -> Iterator[SourceFile]:
    """Those that it names, by their absolute paths."""
    room = MAX_TOTAL_BYTES
    for path in dict.fromkeys(filter(is_own, named_files(command))):
        if room > 0 and (content := read(path)) is not None:
            room -= len(content.data)
            yield source_file(path, "config", content)


def repository_of(folder: str) -> str | None:
    """The top of the git working tree around a folder. A submodule is part of its parent's."""
    while True:
        marker = os.path.join(folder, ".git")
        link = read(marker)
        if os.path.isdir(marker) or (
            link and not re.search(rb"/modules/(?!.*/worktrees/)", link.data)
        ):
            return folder
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
