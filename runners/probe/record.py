"""The base of the declarations in `events`: dataclasses that cost the job almost nothing."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    _Base = object  # TRANSITION
else:

    class _Base:  # TRANSITION: code that still reads by key sees the line's raw JSON
        __slots__ = ("__dict__", "raw")

        def _raw(self):
            return getattr(self, "raw", None) or {"type": self.TYPE, **self.as_dict()}

        def __getitem__(self, key):
            return self._raw()[key]

        def __contains__(self, key):
            return key in self._raw()

        def __or__(self, other):
            return self._raw() | other

        def __ror__(self, other):
            return other | self._raw()

        def get(self, *args):
            return self._raw().get(*args)

        def keys(self):
            return self._raw().keys()

        def items(self):
            return self._raw().items()

    def dataclass_transform(**_: bool) -> Any:
        return lambda cls: cls


# The default of a field for which None means something: that its value is taken away.
UNSET: Any = object()


@dataclass_transform(kw_only_default=True)
class Record(_Base):
    """Takes its fields by keyword. mypy checks them here, and the decoder when they are read."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        # Generating these methods would add 30 ms to the start of each of the job's processes.
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields

    def as_dict(self) -> dict[str, Any]:
        """The fields as a log holds them, without those that are None or at their default."""
        cls, fields = type(self), {}
        for name, value in self.__dict__.items():
            default = getattr(cls, name, None)
            if value is default or (value is None and default is not UNSET):
                continue
            # Not `isinstance`: a process may hold the probe under two names.
            if type(value) in (list, tuple) and value and hasattr(value[0], "as_dict"):
                value = [item.as_dict() for item in value]
            fields[name] = value.as_dict() if hasattr(value, "as_dict") else value
        return fields

    def __eq__(self, other: object) -> bool:
        if type(other) is dict:  # TRANSITION
            return dict(self) == other
        return type(other) is type(self) and self.as_dict() == other.as_dict()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.as_dict().items())
        return f"{type(self).__name__}({fields})"
