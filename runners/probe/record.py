"""The base of the declarations in `events`: dataclasses that cost the job almost nothing."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: bool) -> Any:
        return lambda cls: cls


# The default of a field for which None means something: that its value is taken away.
UNSET: Any = object()
_PLAIN = frozenset({int, float, str, bool, dict})


@dataclass_transform(kw_only_default=True)
class Record:
    """Takes its fields by keyword. mypy checks them here, and the decoder when they are read."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        # Generating these methods would add 30 ms to the start of each of the job's processes.
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)
        cls._defaults = {name: getattr(cls, name, None) for name in cls.__dataclass_fields__}

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields

    def as_dict(self) -> dict[str, Any]:
        """The fields as a log holds them, without those that are None or at their default."""
        return self.added_to({})

    def added_to(self, fields: dict[str, Any]) -> dict[str, Any]:
        default_of = self._defaults.get
        for name, value in self.__dict__.items():
            if value is None:
                if default_of(name) is UNSET:
                    fields[name] = None
            elif value is not default_of(name):
                is_plain = type(value) in _PLAIN or (
                    type(value) is list and value and type(value[0]) in _PLAIN
                )
                fields[name] = value if is_plain else _as_json(value)
        return fields

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.as_dict() == other.as_dict()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.as_dict().items())
        return f"{type(self).__name__}({fields})"


def _as_json(value: Any) -> Any:
    # Not `isinstance`: a process may hold the probe under two names.
    if type(value) in (list, tuple) and value and hasattr(value[0], "as_dict"):
        return [item.as_dict() for item in value]
    return value.as_dict() if hasattr(value, "as_dict") else value
