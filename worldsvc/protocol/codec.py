"""msgpack with NumPy arrays, in OpenPI's encoding. Nothing in a message is ever unpickled or executed."""

import math
from typing import Any

import msgpack
import numpy as np

from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief, one_line

MAX_MESSAGE_BYTES = 64 << 20
MAX_DEPTH = 16
MAX_VALUES = 1 << 18  # One byte of a message can become a Python object, so their number needs a limit of its own.

_DTYPE_KINDS = "biufUS"


class MessageError(ServiceError):
    """A map in which some array is faulty. `raw` is the map, which still tells whom to answer."""

    def __init__(self, cause: ServiceError, raw: dict[Any, Any]) -> None:
        super().__init__(cause.code, cause.message, cause.field)
        self.raw = raw


def pack(message: object) -> bytes:
    packed: bytes = msgpack.packb(message, default=encode_value)
    return packed


def unpack(data: bytes | bytearray | memoryview, max_values: int = MAX_VALUES, max_depth: int = MAX_DEPTH) -> Any:
    """Arrays come back read-only. Raises `ServiceError`, naming the field where one is at fault."""
    budget = max_values

    def count(container: Any) -> Any:
        nonlocal budget
        budget -= len(container) + 1
        if budget < 0:
            raise ValueError(f"it holds more than {max_values} values; send large data as arrays")
        return container

    try:
        limits = {"max_array_len": min(max_values, len(data)), "max_map_len": min(max_values, len(data))}
        value = msgpack.unpackb(data, list_hook=count, object_hook=count, **limits)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ServiceError(Code.BAD_MESSAGE, f"the message is not valid msgpack: {one_line(error)}") from error
    try:
        return _decode(value, "message", max_depth)
    except ServiceError as error:
        raise MessageError(error, value if isinstance(value, dict) else {}) from None


def unpack_map(data: bytes) -> dict[Any, Any]:
    message = unpack(data)
    if not isinstance(message, dict):
        raise ServiceError(Code.BAD_MESSAGE, f"the message must be a msgpack map, not {type(message).__name__}")
    return message


def encode_value(value: object) -> dict[bytes, object]:
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # Tensors and Pillow's images too.
        value = value if isinstance(value, np.generic) else np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in _DTYPE_KINDS:
        raise TypeError(f"cannot send a value of type {getattr(value, 'dtype', type(value).__name__)}")
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}


def _decode(value: Any, field: str, levels_left: int) -> Any:
    if not isinstance(value, dict | list):
        return value
    if levels_left < 0:
        raise ServiceError(Code.BAD_MESSAGE, "the message is nested too deeply")
    if isinstance(value, list):
        return [_decode(item, field, levels_left - 1) for item in value]
    entries = {key.decode("latin-1") if isinstance(key, bytes) else key: item for key, item in value.items()}
    if "__ndarray__" in entries:
        return _array(entries, "dtype", field)
    if "__npgeneric__" in entries:
        return _scalar(entries, field)
    if {"nd", "type", "data"} <= entries.keys():  # The form of the msgpack-numpy package.
        return _array(entries, "type", field) if entries["nd"] else _array(entries | {"shape": []}, "type", field)[()]
    return {key: _decode(item, key if _is_name(key) else brief(key), levels_left - 1) for key, item in entries.items()}


def _is_name(key: str) -> bool:
    return len(key) <= 80 and key.isprintable()


def _array(entries: dict[str, Any], dtype_key: str, field: str) -> np.typing.NDArray[Any]:
    dtype, shape, data = _dtype(entries.get(dtype_key), field), entries.get("shape"), entries.get("data")
    if not isinstance(shape, list) or len(shape) > 8 or not all(type(n) is int and 0 <= n < 1 << 31 for n in shape):
        raise bad_input(field, f"an array's shape must be a list of up to 8 sizes; got {brief(shape)}")
    if not isinstance(data, bytes):
        raise bad_input(field, f"an array's data must be binary; got {type(data).__name__}")
    if (expected := math.prod(shape) * dtype.itemsize) != len(data):
        raise bad_input(field, f"shape {shape} of {dtype.name} needs {expected} bytes, but the data has {len(data)}")
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:
        raise bad_input(field, f"not a usable array: {one_line(error)}") from error


def _scalar(entries: dict[str, Any], field: str) -> Any:
    _dtype(entries.get("dtype"), field)
    if not isinstance(value := entries.get("data"), int | float | str | bytes):
        raise bad_input(field, f"a NumPy scalar's data must be a number or a string; got {brief(value)}")
    return value


def _dtype(name: object, field: str) -> np.dtype[Any]:
    try:
        if isinstance(name, str) and len(name) <= 16 and (dtype := np.dtype(name)).kind in _DTYPE_KINDS:
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise bad_input(field, f"expected a numeric dtype such as '<f4' or '|u1'; got {brief(name)}")
