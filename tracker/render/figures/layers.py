"""Folds a model's parameters into layers: the rows of the map under one module."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracker.analysis.assessment import Whole
from tracker.analysis.majority import group_by
from tracker.store.layer_reader import Key, key_of

MAX_ROWS = 96
_MAX_UNFOLDED = 40

Path = tuple[str, ...]


@dataclass(frozen=True)
class Layer:
    """A module, one parameter, or a range of either."""

    label: str
    keys: tuple[Key, ...]
    is_frozen: bool
    params: dict[str, str | None]  # of the URL that opens it


class ModelTree:
    def __init__(self, wholes: Iterable[Whole]) -> None:
        """Of several attempts, the last one's description counts."""
        latest = {key_of(whole): whole for whole in wholes}.values()
        has_models = len({whole.model for whole in latest}) > 1
        paths = {_path(whole, has_models): whole for whole in latest}
        self.wholes = {path: paths[path] for path in _in_order(list(paths))}
        self.names = {".".join(path): whole for path, whole in self.wholes.items()}

    def find(self, parameter: str) -> str | None:
        """Its full name. A finding gives it without its model."""
        bare = (name for name, whole in self.names.items() if whole.parameter == parameter)
        return parameter if parameter in self.names else next(bare, None)

    def layers(self, module: str, part: str = "", unfolded: bool = False) -> list[Layer]:
        """`part`, such as `0-95`, picks some of the rows of a module that has too many."""
        depth = len(prefix := tuple(module.split(".")) if module else ())
        paths = [path for path in self.wholes if path[:depth] == prefix and len(path) > depth]
        if not paths:
            return []
        rows = {path: [path] for path in paths} if unfolded else _folded(paths, depth)
        layers = [self._layer(row, own, depth) for row, own in rows.items()]
        first, _, last = part.partition("-")
        start = 0
        if first.isdecimal() and last.isdecimal() and len(part) < 16:
            layers = layers[(start := int(first)) : int(last) + 1]
        if (size := -(-len(layers) // MAX_ROWS)) <= 1:
            return layers
        return [_range(layers[at : at + size], start + at) for at in range(0, len(layers), size)]

    def _layer(self, row: Path, paths: Sequence[Path], depth: int) -> Layer:
        wholes = [self.wholes[path] for path in paths]
        target = {"parameter": ".".join(paths[0])} if len(paths) == 1 else {"module": ".".join(row)}
        return Layer(
            ".".join(row[depth:]),
            tuple(map(key_of, wholes)),
            not any(whole.trainable for whole in wholes),
            {"part": None, **target},
        )


def _range(layers: Sequence[Layer], start: int) -> Layer:
    if len(layers) == 1:
        return layers[0]
    return Layer(
        f"{layers[0].label} to {layers[-1].label}",
        tuple(key for layer in layers for key in layer.keys),
        all(layer.is_frozen for layer in layers),
        {"part": f"{start}-{start + len(layers) - 1}"},
    )


def _path(whole: Whole, has_models: bool) -> Path:
    stage = () if whole.stage is None else (f"stage {whole.stage}",)
    return *stage, *(whole.model.split(".") if has_models else ()), *whole.parameter.split(".")


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 16


def _in_order(paths: list[Path]) -> list[Path]:
    """As the model lists them, but numbered ones by number: stages may be interleaved."""
    seen: dict[Path, int] = {}

    def place(path: Path) -> list[tuple[bool, int]]:
        return [
            (True, int(name))
            if _is_number(name)
            else (False, seen.setdefault(path[: at + 1], len(seen)))
            for at, name in enumerate(path)
        ]

    return sorted(paths, key=place)


def _folded(paths: list[Path], depth: int) -> dict[Path, list[Path]]:
    """Each module that owns parameters where those are few; else each block of a numbered list."""
    while len({path[: depth + 1] for path in paths}) == 1 and len(paths[0]) > depth + 1:
        depth += 1
    parents = {path[:at] for path in paths for at in range(depth + 1, len(path) - 1)}
    # A parameter of a module that has children too is a row of its own.
    owners = group_by(paths, lambda p: p if len(p) == depth + 1 or p[:-1] in parents else p[:-1])
    if len(owners) <= _MAX_UNFOLDED:
        return owners
    numbered = (
        (p, next((at for at in range(depth, len(p)) if _is_number(p[at])), 0)) for p in paths
    )
    lists = {path[:at] for path, number in numbered for at in range(depth + 1, number + 1)}

    def row(path: Path) -> Path:
        return next(
            (path[:at] for at in range(depth + 1, len(path)) if path[:at] not in lists), path
        )

    return group_by(paths, row)
