"""Checking a client's inputs against a model's description, before any session sees them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.media.frames import MAX_FRAMES_A_STEP, as_frames, pixels_in_frames
from worldsvc.media.scaling import Target, fit, resize_bicubic
from worldsvc.protocol.arrays import as_array
from worldsvc.protocol.controls import check_controls, key_row
from worldsvc.protocol.description import Field
from worldsvc.protocol.errors import bad_input, brief
from worldsvc.protocol.messages import MAX_TEXT_CHARACTERS
from worldsvc.protocol.poses import check_poses


def validate(given: Mapping[str, Any], fields: Mapping[str, Field]) -> dict[str, Any]:
    """The described inputs, each converted to its canonical form. None counts as absent, and other keys are dropped."""
    clean = {}
    for name, field in fields.items():
        if given.get(name) is not None:
            try:
                clean[name] = _CONVERTERS[field.kind](given[name], field)
            except ValueError as error:
                raise bad_input(name, str(error)) from error
        elif field.required:
            raise bad_input(name, f"missing; expected {expectation(field)}")
    return clean


def pixels_to_convert(given: Mapping[str, Any], fields: Mapping[str, Field]) -> Iterator[int]:
    """About how many pixels `validate` has to decode, convert or scale, picture by picture. This decodes none."""
    for name, field in fields.items():
        if field.kind in ("frames", "image") and given.get(name) is not None:
            yield from pixels_in_frames(given[name], _shrink_target(field))


def refuse_unknown(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given.keys() - known:
        raise bad_input(brief(name), f"not an input here; the inputs are {', '.join(known) or 'none'}")


def expectation(field: Field) -> str:
    size = "H, W, 3" if field.any_size else ", ".join(map(str, field.shape))
    shapes = f"[{size}] or [frames, {size}]" if field.per_frame else f"[{size}]"
    return {
        "frames": f"uint8 RGB of shape [{size}] or [T, {size}]",
        "image": f"uint8 RGB of shape [{size}]",
        "array": f"finite numbers of shape {shapes}",
        "keys": f"0 or 1 of shape {shapes}, or a list of the names of keys",
        "pose": f"a camera-to-world matrix of shape {shapes}",
        "text": "a string",
        "flag": "true or false",
        "integer": "an integer from 0 to 2**63 - 1",
    }[field.kind]


def _mismatch(value: object, field: Field) -> ValueError:
    got = f"{value.dtype.name} of shape {list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
    return ValueError(f"expected {expectation(field)}; got {got}")


def _shrink_target(field: Field) -> Target | None:
    if not field.any_size or field.scaling == "bicubic" or not (field.kind == "image" or field.prescale):
        return None
    height, width = field.shape[:2]
    return Target(height, width, field.scaling)


def _frames(value: Any, field: Field) -> NDArray[np.uint8]:
    try:
        return as_frames(value, None if field.any_size else field.shape[:2], _shrink_target(field))
    except ValueError as error:
        raise ValueError(f"expected {expectation(field)}; {error}") from error


def _image(value: Any, field: Field) -> NDArray[Any]:
    frames = _frames(value, field)
    if len(frames) != 1:
        raise ValueError(f"expected {expectation(field)}; got {len(frames)} frames")
    height, width = field.shape[:2]
    if field.scaling == "bicubic":
        return resize_bicubic(frames[0], height, width)
    return fit(frames[0], height, width, field.scaling)  # A large one has been shrunk, and a small one grows here.


def _array(value: Any, field: Field) -> NDArray[np.float64]:
    try:
        array = as_array(value)
    except ValueError as error:
        raise ValueError(f"expected {expectation(field)}; {error}") from error
    if array.dtype.kind not in ("biuf" if field.kind == "keys" else "iuf"):
        raise _mismatch(value, field)
    has_rows = field.per_frame and array.shape[1:] == field.shape and 1 < len(array) <= MAX_FRAMES_A_STEP
    is_one_row = array.shape in (field.shape, (1, *field.shape))
    is_bare_number = array.shape == () and field.shape == (1,)
    if not (has_rows or is_one_row or is_bare_number):
        raise _mismatch(array, field)
    numbers = array.astype(np.float64).reshape(array.shape if has_rows else field.shape)
    if not (np.abs(numbers) <= np.finfo(np.float32).max).all():
        raise ValueError(f"expected {expectation(field)}; got NaN, infinity or a number too large for float32")
    return check_controls(numbers, field)


def _keys(value: Any, field: Field) -> NDArray[np.float64]:
    def as_row(item: Any) -> Any:
        names = [item] if isinstance(item, str) else item
        are_names = isinstance(names, list) and (not names or any(isinstance(name, str) for name in names))
        return key_row(names, field) if are_names else item

    has_rows = isinstance(value, list) and value and all(isinstance(item, list) for item in value)
    return _array([as_row(item) for item in value] if has_rows else as_row(value), field)


def _pose(value: Any, field: Field) -> NDArray[np.float64]:
    return check_poses(_array(value, field))


def _text(value: Any, field: Field) -> str:
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "US":
        value = value.item()
    if isinstance(value, bytes):  # As TensorFlow's datasets hold it.
        value = value.decode()
    if not isinstance(value, str):
        raise _mismatch(value, field)
    if len(value) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"expected at most {MAX_TEXT_CHARACTERS} characters; got {len(value)}")
    value.encode()  # Lone surrogates raise a ValueError here, not deep in a tokenizer.
    return value


def _flag(value: Any, field: Field) -> bool:
    if not isinstance(value, bool):
        raise _mismatch(value, field)
    return value


def _integer(value: Any, field: Field) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"expected {expectation(field)}; got {brief(value)}")
    return value


_CONVERTERS: dict[str, Callable[[Any, Field], Any]] = {
    "frames": _frames,
    "image": _image,
    "array": _array,
    "keys": _keys,
    "pose": _pose,
    "text": _text,
    "flag": _flag,
    "integer": _integer,
}
