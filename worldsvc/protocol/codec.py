"""msgpack with NumPy arrays, in OpenPI's encoding. Nothing in a message is ever unpickled or executed."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import msgpack
import numpy as np
from numpy.typing import NDArray

from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief, one_line

FrameFormat: TypeAlias = Literal["raw", "jpeg", "h264"]

MAX_MESSAGE_BYTES = 64 << 20
MAX_TOGETHER = 1024  # Forks in one request, and requests in one batch.
MAX_DEPTH = 16
MAX_VALUES = 1 << 18  # One byte of a message can become a Python object, so their number needs a limit of its own.

_DTYPE_KINDS = "biufUS"
_INDIRECT_MODES = ("1", "P", "PA", "LA", "CMYK", "YCbCr", "HSV", "LAB")  # Their numbers would be taken for RGB.
# The first bytes of msgpack's arrays and maps.
_ARRAYS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_UNCOUNTED_LEVELS = 3  # Outside the message, the message itself, and an innermost array's shape.


class MessageError(ServiceError):
    """A map in which some array is faulty. `raw` is the map, which still tells whom to answer."""

    def __init__(self, cause: ServiceError, raw: dict[Any, Any]) -> None:
        super().__init__(cause.code, cause.message, cause.field)
        self.raw = raw


def pack(message: object) -> bytes:
    packed: bytes = msgpack.packb(message, default=encode_value)
    return packed


def pack_reply(message: object, has_text_keys: bool) -> bytes:
    """Each array is one map that both OpenPI's codec and the msgpack-numpy package can read.

    With `has_text_keys`, so can a codec that writes those keys as text. The map then holds the data twice.
    """

    def encode(value: object) -> object:
        entries = encode_value(value)
        if b"__ndarray__" in entries:
            kind = np.dtype(str(entries[b"dtype"])).kind  # vLLM-Omni's codec compares it with the type.
            entries |= {b"nd": True, b"type": entries[b"dtype"], b"kind": kind.encode()}
        as_text = {key.decode(): each for key, each in entries.items() if has_text_keys}
        return dict([*entries.items(), *as_text.items()])

    packed: bytes = msgpack.packb(message, default=encode)
    return packed


def pack_with_string_keys(message: object) -> bytes:
    def encode(value: object) -> object:
        return {key.decode(): each for key, each in encode_value(value).items()}

    packed: bytes = msgpack.packb(message, default=encode)
    return packed


def unpack(data: bytes, trusted: bool = False, on_text_keys: Callable[[], None] = lambda: None) -> Any:
    """Arrays come back read-only. Raises `ServiceError`, naming the field where one is at fault."""
    if not trusted:
        count_values(data, MAX_VALUES, MAX_DEPTH)
    with _reading():
        value = msgpack.unpackb(data)
    try:
        return _decode(value, "message", on_text_keys)
    except ServiceError as error:
        raise MessageError(error, value if isinstance(value, dict) else {}) from None


def unpack_map(data: bytes | str, on_text_keys: Callable[[], None] = lambda: None) -> dict[Any, Any]:
    if isinstance(data, str):
        raise ServiceError(Code.BAD_MESSAGE, "expected a binary frame with a msgpack map; got a text frame")
    message = unpack(data, on_text_keys=on_text_keys)
    if not isinstance(message, dict):
        raise ServiceError(Code.BAD_MESSAGE, f"the message must be a msgpack map, not {type(message).__name__}")
    return message


def count_values(data: bytes, max_values: int, max_depth: int) -> int:
    """It reads the containers' headers and builds nothing, so too many are refused before they take any memory."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    count = 0
    unread = [1]  # For each open container, how many of its values are still to come.
    unpacker.feed(data)
    with _reading():
        while unread:
            if not unread[-1]:
                unread.pop()
                continue
            unread[-1] -= 1
            if (marker := data[unpacker.tell()]) not in _ARRAYS and marker not in _MAPS:
                unpacker.skip()
                continue
            length = unpacker.read_array_header() if marker in _ARRAYS else unpacker.read_map_header()
            unread.append(length if marker in _ARRAYS else 2 * length)
            count += length + 1
            if count > max_values:
                raise ValueError(f"it holds more than {max_values} values; send large data as arrays")
            if len(unread) > max_depth + _UNCOUNTED_LEVELS:
                raise ValueError("it is nested too deeply")
    return count


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, msgpack.UnpackException) as error:
        cause = "it is cut short" if isinstance(error, IndexError | msgpack.OutOfData) else one_line(error)
        raise ServiceError(Code.BAD_MESSAGE, f"the message is not valid msgpack: {cause}") from error


def encode_value(value: Any) -> dict[bytes, object]:
    if getattr(value, "mode", None) in _INDIRECT_MODES:  # One of Pillow's images. A client may not have Pillow.
        value = value.convert("RGBA")
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # Tensors and Pillow's images too.
        value = value if isinstance(value, np.generic) else np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in _DTYPE_KINDS:
        raise TypeError(f"cannot send a value of type {getattr(value, 'dtype', type(value).__name__)}")
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}


def _decode(value: Any, field: str, on_text_keys: Callable[[], None]) -> Any:
    if not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_decode(item, field, on_text_keys) for item in value]
    if "data" in value and not value.keys().isdisjoint(("__ndarray__", "__npgeneric__", "nd")):
        on_text_keys()
    entries = {key.decode("latin-1") if isinstance(key, bytes) else key: item for key, item in value.items()}
    if "__ndarray__" in entries:
        return _array(entries, "dtype", field)
    if "__npgeneric__" in entries:
        return _scalar(entries, field)
    if {"nd", "type", "data"} <= entries.keys():  # The form of the msgpack-numpy package.
        return _array(entries, "type", field) if entries["nd"] else _array(entries | {"shape": []}, "type", field)[()]
    return {key: _decode(item, key if _is_name(key) else brief(key), on_text_keys) for key, item in entries.items()}


def _is_name(key: str) -> bool:
    return len(key) <= 80 and key.isprintable()


def _array(entries: dict[str, Any], dtype_key: str, field: str) -> NDArray[Any]:
    dtype = _dtype(entries.get(dtype_key), field)
    shape = entries.get("shape")
    data = entries.get("data")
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
