"""Finds the tensors in a pickle without running it: every name in it stands for an inert class."""

import pickle
import re
from typing import IO, Any, NamedTuple

_STORAGE_BITS = {"Double": 64, "Long": 64, "Float": 32, "Int": 32, "Half": 16, "Short": 16}
_STORAGE_BITS |= {"ComplexDouble": 128, "ComplexFloat": 64}


class Storage(NamedTuple):
    key: str
    itemsize: int


class TensorView(NamedTuple):
    """Its offset and strides count elements."""

    storage: Storage
    itemsize: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class InertUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the pickle names."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.tensors: list[TensorView] = []
        self.storages: dict[str, Storage] = {}
        self.states: list[Any] = []  # of the objects that it would have made

    def find_class(self, module: str, name: str) -> type:
        unpickler = self

        class Inert:
            label = name

            def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
                unpickler._see_call(name, args)
                return super().__new__(cls)

            def __setstate__(*args: Any) -> None:
                unpickler.states.append(args[-1])

            def __call__(*args: Any, **kwargs: Any) -> Any:
                return args[0]

            __setitem__ = append = extend = add = __call__

        return Inert

    def _see_call(self, name: str, args: tuple[Any, ...]) -> None:
        if name == "_rebuild_from_type_v2":  # a subclass, or a tensor with attributes
            self._see_call(args[0].label, args[2])
        elif name.startswith("_rebuild_tensor"):
            storage, offset, shape, strides = args[:4]
            itemsize = _itemsize(args[6].label) if name.endswith("v3") else storage.itemsize
            self.tensors.append(TensorView(storage, itemsize, offset, shape, strides))

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":  # before torch 1.6, also a module's class
            return identity[1]
        _, kind, key, *_ = identity
        return self.storages.setdefault(key, Storage(key, _itemsize(kind.label)))


def _itemsize(name: str) -> int:
    """Of a storage class, such as `BFloat16Storage`, or a dtype, such as `float8_e4m3fn`."""
    digits = re.search(r"\d+", name)
    bits = int(digits[0]) if digits else _STORAGE_BITS.get(name.removesuffix("Storage"), 8)
    return max(1, bits // 8)
