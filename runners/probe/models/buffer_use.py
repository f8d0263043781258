"""Tells from a module's source whether what its `forward` returns depends on a buffer.

That sets a codebook apart from a counter, and from a batch norm's statistics, which only an
evaluation reads. Following the tensors themselves would take a dispatch mode, which changes how
the job runs.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from enum import IntEnum
from types import FunctionType
from typing import Any

_METADATA = {"shape", "size", "numel", "dim", "ndim", "dtype", "device"}
# They take statistics that they only update in training, or a tensor for its form alone.
_NOT_READING = {"batch_norm", "instance_norm", "zeros_like", "ones_like", "empty_like", "len"}


class Use(IntEnum):
    UNKNOWN = 0  # `forward` never names it, or its source cannot be read
    WRITTEN = 1  # nothing that it returns depends on it
    INDIRECT = 2  # another buffer does, or a later value of several, which may be a statistic
    OUTPUT = 3


@functools.lru_cache(maxsize=256)
def use_of(kind: type, attribute: str, training: bool, owner: str = "self") -> Use:
    """By a module of this class, of its own buffer, or of that of a module called `owner` in it."""
    flow = _Flow(kind, attribute, training, owner)
    if owner == "self" and _Flow(kind, attribute, training).is_overwritten_first():
        return Use.WRITTEN
    use = flow.of_method("forward")
    # As a codebook is computed from moving counts and sums.
    others = (_Flow(kind, name, training) for name in flow.written - {attribute})
    if use is Use.WRITTEN and any(other.of_method("forward") is Use.OUTPUT for other in others):
        return Use.INDIRECT
    return use


@functools.lru_cache(maxsize=256)
def getters_of(kind: type, attribute: str, training: bool) -> list[str]:
    """The methods, such as `normalise`, whose result depends on a buffer that they name."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    naming = (name for name, member in members if attribute in _names_in(member))
    flow = _Flow(kind, attribute, training)
    return [name for name in naming if flow.of_method(name) >= Use.INDIRECT]


class _Flow:
    def __init__(self, kind: type, attribute: str, training: bool, owner: str = "self") -> None:
        self._kind, self._training = kind, training
        self._buffer = owner, attribute
        self._methods: dict[str, Use] = {}
        self._is_named = False
        self.written: set[str] = set()  # the module's attributes that are computed from it

    def of_method(self, name: str) -> Use:
        if name not in self._methods:
            self._methods[name] = Use.UNKNOWN  # for a method that calls itself
            returned: list[Use] = []
            for base in self._kind.__mro__:
                if base.__module__ != "torch.nn.modules.module":
                    self._follow(_body(_function(vars(base).get(name))), set(), returned)
            self._methods[name] = max([*returned, Use.WRITTEN if self._is_named else Use.UNKNOWN])
        return self._methods[name]

    def is_overwritten_first(self) -> bool:
        """Whether each pass replaces it before using it, as with a scale taken from the batch."""
        name = ".".join(self._buffer)
        for statement in _body(_function(inspect.getattr_static(self._kind, "forward", None))):
            value: Any = getattr(statement, "value", None)
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                return not self._reads(value, set())
            if isinstance(value, ast.Call) and ast.unparse(value.func) == f"{name}.copy_":
                return not any(self._reads(part, set()) for part in value.args)
            if self._reads(statement, set()) or self._is_named:
                break
        return False

    def _follow(self, body: list[ast.stmt], names: set[str], returned: list[Use]) -> bool:
        """`names` are the variables that depend on the buffer. Returns whether the body returns."""
        for statement in body:
            if isinstance(statement, ast.Return):
                returned.append(self._of_result(statement.value, names))
                return True
            if isinstance(statement, ast.If) and (holds := self._holds(statement.test)) is not None:
                if self._follow(statement.body if holds else statement.orelse, names, returned):
                    return True
            elif isinstance(statement, ast.With):
                if self._follow(statement.body, names, returned):
                    return True
            elif isinstance(statement, (ast.If, ast.For, ast.While, ast.Try)):
                if isinstance(statement, ast.For) and self._reads(statement.iter, names):
                    names |= _variables(statement.target)
                branches = set(names), set(names)
                self._follow(statement.body, branches[0], returned)
                self._follow(statement.orelse, branches[1], returned)
                names.update(*branches)
            else:
                self._assign(statement, names)
        return False

    def _assign(self, statement: ast.stmt, names: set[str]) -> None:
        targets: list[Any] = []
        if isinstance(statement, ast.Assign):
            targets = statement.targets
        elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
            targets = [statement.target]
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            targets = [statement.value.func]  # as in `x.sub_(mean)`
        for target in targets:
            self._reads(target, names)  # to note that the buffer is named
        if self._reads(getattr(statement, "value", None), names):
            names.update(*map(_variables, targets))
            self.written.update(*(re.findall(r"^self\.(\w+)", ast.unparse(t)) for t in targets))
        elif isinstance(statement, ast.Assign):
            for target in targets:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                names -= {part.id for part in parts if isinstance(part, ast.Name)}

    def _of_result(self, value: Any, names: set[str]) -> Use:
        first = value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value
        if not isinstance(first, ast.Dict) and self._reads(first, names):
            return Use.OUTPUT
        return Use.INDIRECT if self._reads(value, names) else Use.UNKNOWN

    def _reads(self, node: Any, names: set[str]) -> bool:
        if isinstance(node, ast.Name):
            return node.id in names
        if isinstance(node, ast.IfExp) and (holds := self._holds(node.test)) is not None:
            return self._reads(node.body if holds else node.orelse, names)
        if isinstance(node, ast.Attribute):
            holder = ast.unparse(node.value).rpartition(".")[2]
            if (holder, node.attr) == self._buffer:
                self._is_named = True
                return True
            if holder in ("self", "super()"):
                return self.of_method(node.attr) >= Use.INDIRECT
            if node.attr in _METADATA:
                return False
        # Every part is looked at, since any may name the buffer.
        parts = [self._reads(part, names) for part in ast.iter_child_nodes(node)] if node else []
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
        return any(parts) and called not in _NOT_READING

    def _holds(self, test: ast.expr) -> bool | None:
        """By the module's mode alone, whatever else the test asks; None if it does not ask that."""
        if getattr(test, "attr", None) == "training" or getattr(test, "id", None) == "training":
            return self._training
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self._holds(test.operand)) is None else not inner
        if isinstance(test, ast.BoolOp):
            parts = set(map(self._holds, test.values)) - {None}
            return (any if isinstance(test.op, ast.Or) else all)(parts) if parts else None
        return None


def _variables(target: Any) -> set[str]:
    """Those that an assignment to `target` changes."""
    if isinstance(target, (ast.Tuple, ast.List)):
        return set().union(*map(_variables, target.elts))
    if isinstance(target, (ast.Subscript, ast.Attribute, ast.Starred)):
        return _variables(target.value)
    return {target.id} - {"self", "torch", "dist"} if isinstance(target, ast.Name) else set()


def _function(member: Any) -> FunctionType | None:
    method = member.fget if isinstance(member, property) else member
    return inspect.unwrap(method) if isinstance(method, FunctionType) else None


def _names_in(member: Any) -> tuple[str, ...]:
    return getattr(getattr(_function(member), "__code__", None), "co_names", ())


@functools.lru_cache(maxsize=256)
def _body(method: Any) -> list[ast.stmt]:
    if method is None:
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, TypeError, ValueError, SyntaxError):
        return []
    return tree.body[0].body if isinstance(tree.body[0], ast.FunctionDef) else []
