"""An event's packed fields: arrays of numbers in base64."""

import binascii
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


def unpack(packed: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(msgspec.convert(packed, bytes), dtype)  # thrice as fast as `binascii`


def pack(array: NDArray[Any], dtype: str) -> str:
    return binascii.b2a_base64(np.ascontiguousarray(array, dtype).data, newline=False).decode()
