"""Takes secrets out of a source or config file, and leaves each line in its place.

In a program only a literal can be a secret: `token = next_token` and `key = self.k_proj(x)` stay,
or a change to them would be hidden. In a config file or a shell script, a bare word can be one.
"""

from __future__ import annotations

import bisect
import functools
import re
import string
from collections.abc import Iterator

from ...masking import MASK, mask_unnamed
from ...secret_names import STEMS, holds_only_secrets, is_password, is_secret, may_hold_secret

Span = tuple[int, int]

_PROGRAMS = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".js")
_MAX_STATEMENT = 20_000  # characters
_MAX_NAME = 100
_MIN_REPEATED = 8  # a shorter secret could be any word or number
_MAX_STEPS = 100_000  # for one file. Not a time, since the same file must give the same result.

_KEY_BLOCK = re.compile(
    r"(-----BEGIN[A-Z0-9 ]{0,20} PRIVATE KEY(?: BLOCK)?-----)"
    r"((?:(?!-----(?:BEGIN|END)).){0,20000})",
    re.DOTALL,
)
_BASE64 = re.compile(r"(?<!\\)[A-Za-z0-9+/=]+")
_KEY_LINE = re.compile(r"(?<!\\)(?=[A-Za-z+/=]{0,80}[0-9])[A-Za-z0-9+/=]{32,}")

_STRING = (
    r'''"""(?:[^\\]|\\.)*?"""|\'\'\'(?:[^\\]|\\.)*?\'\'\''''
    r"""|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
)
_PROSE = re.compile(rf"{_STRING}|#[^\n]*", re.DOTALL)
_TOKEN = re.compile(rf"[rbuRBU]?({_STRING})|#[^\n]*|\\\n|\w+|\S|\n", re.DOTALL)
# Sought from the telling word on, which is many times faster than trying each name.
_NAME_END = re.compile(
    rf"""(?:{"|".join(STEMS)}|login)[\w.-]{{0,{_MAX_NAME}}}(?=[\s"'\\:=(>,\]])"""
)
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_.-"
_SEPARATOR = re.compile(
    r"""(?P<quote>\\?["']\]?)?[ \t]*(?:
        (?P<equals>:[ \t]*[\w.\[\], |]{1,60}?[ \t]=(?!=) | [=!:?]?=)  # also after a type
      | (?P<colon>:-?) | (?P<comma>,) | (?P<call>\() | (?P<tag>>) | (?<=[ \t])
    )[ \t]*""",
    re.VERBOSE,
)
_LOOKUP = re.compile(r"(?:get|getenv|putenv|setenv|setdefault|pop)\(\s*[\"']$")
_OR = re.compile(r"""["'](?:, *(?:None|""|''))?\)\s+or\s""")  # as in `getenv("NAME") or "value"`
_DECLARATION = re.compile(r"(?:argument|option|Option|DEFINE_\w+)\(\s*(?:[\"']-\w[\"'],\s*)?[\"']$")
_TARGETS = re.compile(r"(?:, [\w.]+){0,20} = ")
_NEXT_LINE = re.compile(r"""["']?[ \t]*(\\?)\r?\n[ \t]*(?:- )?""")
_NEXT_VALUE = re.compile(r"""["']?\s+value:[ \t]*""")  # as Kubernetes lists variables
_WORD = re.compile(r"""(\\?["'])(.*?)\1|([^\s&;,"'\\<>(){}\[\]]+)""")
_REST_OF_LINE = re.compile(r"""(?![{\["'$<])(.+?)(?=[ \t]+#|[ \t\r]*$)""", re.MULTILINE)
_BLOCK = re.compile(r"([|>][-+0-9]*)?[ \t]*(?:#.*)?\r?\n")
_ENTRY = re.compile(r"[ \t]*(?:- +)?(?P<key>[\w.-]+:(?: +|\r?$))?(?P<value>[^\r]*)")
_COMPUTED = re.compile(r"\$[\w({].*|\{[\w.\[\]'\"!:]*}|\{\{.*|%\(?\w*\)?s|[*&!]\w+|`.*|\W*")
_FALLBACK = re.compile(r"""["']?\$\{[\w.:]+(?::[-=]|,)([^}\n]{1,2000})}""")  # `${NAME:-value}`
_PARAMETER = re.compile(r"[a-z_]+(?:\.(?:[a-z_]+\d?|\d+|\{\w*}))+")  # as in `hf_key = "h.0.attn"`
_WRAPPERS = ("str(", "SecretStr(", "Secret(")
_OTHER_ARGUMENT = rf"(?:{_STRING}|[\w.]+)\s*,\s*"
# Commands that take a password under a short flag.
_COMMANDS = {
    "curl ": r""" (?:-u|--user)[ =]["']?[\w.@-]+:""",
    "docker login": r""" -p ["']?""",
    "sshpass": r""" -p ?["']?""",
}


class TooSlow(Exception):
    """So much of the file looks like secrets that masking it would hold up the job."""


def mask_source(path: str, text: str) -> str:
    if "PRIVATE KEY" in text:
        text = _KEY_BLOCK.sub(_masked_key, text)
    text = mask_unnamed(text)
    for command, flag in _COMMANDS.items():
        if command in text:
            text = re.sub(
                rf"""({command.strip()}(?:.|\\\n){{0,500}}?{flag})[^\s"'${{]+""", rf"\1{MASK}", text
            )
    source, pieces, secrets, done = _Source(path, text), [], set(), 0
    for start, end in sorted(source.secrets()):
        if start >= done:
            secrets.add(text[start:end])
            pieces += [text[done:start], re.sub(r"\S(?:.*\S)?", MASK, text[start:end])]
            done = end
    text = "".join([*pieces, text[done:]])
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_REPEATED and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])\S+", secret):
            source.spend(len(text) // 2000)
            text = text.replace(secret, MASK)
    return text


def _masked_key(block: re.Match[str]) -> str:
    """A program may name the first line of a key, and hold none."""
    is_whole = block.string.startswith("-----END", block.end()) and _KEY_LINE.search(block[2][:400])
    return block[1] + (_BASE64 if is_whole else _KEY_LINE).sub(MASK, block[2])


class _Source:
    def __init__(self, path: str, text: str) -> None:
        self._text, self._is_program = text, path.endswith(_PROGRAMS)
        self._steps = 0

    def spend(self, steps: int) -> None:
        """A step is about a microsecond's work."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise TooSlow

    def secrets(self) -> Iterator[Span]:
        text = self._text
        for found in _NAME_END.finditer(text.encode().lower().decode()):  # it keeps the length
            before = text[max(0, found.start() - _MAX_NAME) : found.start()]
            start = found.start() - len(before) + len(before.rstrip(_NAME_CHARACTERS))
            name = text[start : found.end()]
            if name.endswith("login") and text.startswith("(", found.end()):
                yield from self._literals("key", found.end(), is_given=False)
                yield from self._later_literal("password", found.end() + 1, 1)
            elif may_hold_secret(name):
                yield from self._value_of(name, start, found.end())

    def _value_of(self, name: str, start: int, end: int) -> Iterator[Span]:
        self.spend(10)
        text = self._text
        before = text[max(0, start - _MAX_NAME) : start]
        line = before.rpartition("\n")[2]
        if "name:" in line and (listed := _NEXT_VALUE.match(text, end)):
            yield from self._word(name, listed.end(), is_line=True)
        if line == "[" and text.startswith("]", end) and holds_only_secrets(name):
            yield from self._table(name, end)
        rest = _TARGETS.match(text, end)  # as in `user, password = ...`
        if rest and "," in line + rest[0] and re.fullmatch(r"\s*(?:[\w.]+, )*", line):
            yield from self._later_literal(name, rest.end(), line.count(","))
            return
        below = name.startswith("--") and not self._is_program and _NEXT_LINE.match(text, end)
        if below and (below[1] or not line.strip(" -\"'")):  # a flag whose value has its own line
            yield from self._word(name, below.end())
        if otherwise := _OR.match(text, end):
            yield from self._literals(name, otherwise.end())
        if not (after := _SEPARATOR.match(text, end)):
            return
        at, is_flag = after.end(), name.startswith("--")
        if after["call"]:
            yield from self._literals("key", end, is_given=False)
        elif after["comma"] and after["quote"]:
            if _DECLARATION.search(before):
                yield from self._literals(name, at, is_given="DEFINE_" in before, is_call=True)
            elif is_flag or _LOOKUP.search(before):
                yield from self._literals(name, at, is_call=text.startswith("\n", at))
        elif after["comma"]:
            if before.endswith("env:"):  # Hydra's `${oc.env:NAME,default}`
                yield from self._word(name, at)
        elif after["tag"]:
            if before.endswith("<"):
                yield from self._word(name, at)
        elif after["equals"] or after["colon"]:
            is_first = not line.strip(" \t-#\"'") or line.strip() == "export"
            if self._is_program or text.startswith(("'", '"', "[", "{"), at):
                is_block = after["colon"] and not after["quote"] and self._is_program
                if not is_block or text.startswith(("'", '"'), at):  # as `if not api_key:`
                    yield from self._literals(name, at)
            elif after["colon"] and is_first and (block := _BLOCK.match(text, at)):
                yield from self._block(name, at, len(line) - len(line.lstrip()), bool(block[1]))
            if fallback := _FALLBACK.match(text, at):
                yield from [fallback.span(1)] * self._is_secret(name, fallback.span(1))
            is_spaced = text[at - 1] in " \t"
            if not self._is_program:
                is_prose = bool(after["colon"]) and is_spaced and not is_first
                yield from self._word(name, at, is_first and is_spaced, is_prose)
            elif not text.startswith(("'", '"'), at):
                yield from self._word_in_prose(name, at, is_sentence=is_spaced)
        elif not after["quote"] and (is_flag or line.strip() in ("ENV", "setenv")):
            yield from (self._word_in_prose if self._is_program else self._word)(name, at)

    def _literals(
        self, name: str, at: int, is_given: bool = True, is_call: bool = False
    ) -> Iterator[Span]:
        """Among the strings of an expression, or with `is_call` of a call's remaining arguments.

        One that `is_given` is the value itself, where another may be a prompt or the key of a dict.
        """
        text, depth, last = self._text, 0, ["", ""]
        for token in _TOKEN.finditer(text, at, at + _MAX_STATEMENT):
            word = token[0]
            self.spend(1 + len(word) // 50)
            if word[0] in "#\\" or (word == "\n" and (depth or is_call)):
                continue
            depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
            if depth < 0 or (not depth and word in ("\n", ",", ";", ":") and not is_call):
                return
            is_default = last in (["default", "="], ["default_value", "="]) or last[1] in (
                "or",
                "else",
            )
            if token[1]:
                quotes = 3 if token[1][:3] in ('"""', "'''") else 1
                span = token.start(1) + quotes, token.end() - quotes
                is_key = depth and text.startswith(":", token.end())
                if not is_key and self._is_secret(name, span, is_given or is_default):
                    yield span
            elif word.isdigit() and is_given and not depth and self._is_secret(name, token.span()):
                yield token.span()
            elif word == ",":
                is_given = (is_given and not is_call) or last[0] in ("get(", "getenv(")
            elif f"{word}(" in _WRAPPERS or last[1] + word in _WRAPPERS:
                pass
            elif word not in ("(", "[", "]", ":", "+") or last[1].isidentifier():
                is_given = is_given and word == "{" and holds_only_secrets(name)
            last = [last[1], last[1] + word if word == "(" else word]

    def _later_literal(self, name: str, at: int, skipped: int) -> Iterator[Span]:
        if others := re.compile(rf"\s*(?:{_OTHER_ARGUMENT}){{{skipped}}}").match(self._text, at):
            yield from self._literals(name, others.end())

    def _table(self, name: str, at: int) -> Iterator[Span]:
        """The values of a TOML or INI section such as `[secrets]`."""
        section = self._text[at : at + _MAX_STATEMENT].partition("\n[")[0]
        for entry in re.finditer(r"\n[\w.-]+ *= *", section):
            yield from self._word(name, at + entry.end(), is_line=True)

    def _word(
        self, name: str, at: int, is_line: bool = False, is_prose: bool = False
    ) -> Iterator[Span]:
        whole = is_line and is_secret(name, "word") and _REST_OF_LINE.match(self._text, at)
        if value := whole or _WORD.match(self._text, at):
            span = value.span(value.lastindex or 0)
            is_flag = value[0].startswith("--")
            if not is_flag and self._is_secret(name, span, is_prose=is_prose):
                yield span

    def _word_in_prose(self, name: str, at: int, is_sentence: bool = False) -> Iterator[Span]:
        """In a program's strings and comments, which may hold a command or a config file."""
        for start, end in self._word(name, at, is_prose=is_sentence):
            word, after = self._text[start:end], self._text[end : end + 1]
            is_code = after in ("(", "[") or word == name or re.fullmatch(r"[a-z_]+(\.\w+)+", word)
            if is_code or (is_sentence and after == " " and word.isalpha()):
                continue
            index = bisect.bisect(self._prose, (start, start))
            if index and self._prose[index - 1][1] > start:
                yield start, end

    @functools.cached_property
    def _prose(self) -> list[Span]:
        return [found.span() for found in _PROSE.finditer(self._text)]

    def _block(self, name: str, at: int, indent: int, is_text: bool) -> Iterator[Span]:
        """YAML's text, list or dict on the lines below a name."""
        self.spend(20)
        at = self._text.index("\n", at) + 1
        for line in self._text[at : at + _MAX_STATEMENT].split("\n"):
            self.spend(2)
            depth = len(line) - len(line.lstrip(" \t")) + line.lstrip().startswith("- ")
            if line.strip() and depth <= indent:
                return
            if entry := _ENTRY.match(line):
                start = entry.start("key" if is_text and entry["key"] else "value")
                is_given = is_text or not entry["key"] or holds_only_secrets(name)
                span = at + start, at + entry.end()
                if is_given and self._is_secret(name, span):
                    yield span
            at += len(line) + 1

    def _is_secret(
        self, name: str, span: Span, is_given: bool = True, is_prose: bool = False
    ) -> bool:
        value = self._text[span[0] : span[1]].strip()
        self.spend(5 + len(value) // 20)
        if _COMPUTED.fullmatch(value) and not (
            is_password(name) and re.match(r"[*&!$]\w*\d", value)
        ):
            return False
        if name.lower().endswith(("hf_key", "hf_keys")) and _PARAMETER.fullmatch(value):
            return False
        # To a program, `token = "the"` is a piece of text.
        is_text = self._is_program and not (len(value) >= _MIN_REPEATED and re.search(r"\d", value))
        return is_secret(name if is_given else "key", value, printed=is_prose or is_text)
