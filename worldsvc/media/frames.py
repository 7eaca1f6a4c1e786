"""Frames and images in the forms that clients send, as uint8 RGB. What could mean two things raises ValueError."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from worldsvc.media.images import MAX_PIXELS, from_array, load_image, pixels_in_file, to_array
from worldsvc.media.scaling import Target
from worldsvc.protocol.arrays import as_array

MAX_FRAMES_A_STEP = 1024
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class _Clip:
    frames: NDArray[np.uint8]
    given_shape: tuple[int, ...]  # That of `frames`, before they were shrunk.


def as_frames(value: object, size: tuple[int, ...] | None, shrink_to: Target | None = None) -> NDArray[np.uint8]:
    """[T, H, W, 3]. Each frame must have the height and width `size`, unless that is None.

    Without a `size`, each frame that is larger than `shrink_to` is scaled to it before the next is decoded.
    """
    if not _is_list_of_frames(value):
        return _clip(value, size, MAX_PIXELS, shrink_to).frames
    _check_count(len(value))
    clips = [_clip(each, size, MAX_PIXELS // len(value), shrink_to) for each in value]
    if len(shapes := sorted({clip.given_shape for clip in clips})) > 1 or len(clips[0].frames) > 1:
        raise ValueError(f"got a list that is not single frames of one size: {list(map(list, shapes[:3]))}")
    return np.concatenate([clip.frames for clip in clips])


def pixels_in_frames(value: object, shrink_to: Target | None) -> Iterator[int]:
    """About how many pixels `as_frames` has to decode, convert or scale, part by part. This decodes none."""
    if _needs_no_work(value, shrink_to):
        return
    for part in value[:MAX_FRAMES_A_STEP] if _is_list_of_frames(value) else [value]:
        try:
            array = _as_array(part)
        except ValueError:  # `as_frames` will refuse it here.
            return
        if _may_be_a_file(array):
            yield pixels_in_file(array.tobytes())
        if array.ndim > 1:
            channels = 3 if 3 in array.shape else 1
            yield array.size // channels


def _needs_no_work(value: object, shrink_to: Target | None) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim < 3 or value.shape[-1] != 3:
        return False
    return shrink_to is None or not shrink_to.is_smaller_than(*value.shape[-3:-1])


def _is_list_of_frames(value: object) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) > 0 and all(map(_is_one_frame, value))


def _is_one_frame(item: object) -> bool:
    is_row_of_pixels = isinstance(item, np.ndarray) and item.shape[1:] in ((3,), (4,))
    return isinstance(item, bytes | np.ndarray) and not is_row_of_pixels


def _as_array(value: object) -> NDArray[Any]:
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if not isinstance(value, list | np.ndarray):
        raise ValueError(f"got {type(value).__name__}")
    return as_array(value)


def _may_be_a_file(array: NDArray[Any]) -> bool:
    """`cv2.imencode` gives a row of bytes. Its older releases give a column, which could also be a grey picture."""
    return array.dtype == np.uint8 and array.ndim > 0 and array.shape[1:] in ((), (1,))


def _clip(value: object, size: tuple[int, ...] | None, max_pixels: int, shrink_to: Target | None) -> _Clip:
    array = _as_array(value)
    if not _may_be_a_file(array):
        return _clip_from_array(array, size, shrink_to)
    if size is not None:
        max_pixels = min(max_pixels, size[0] * size[1])
    try:
        image = load_image(array.tobytes(), max_pixels, must_be_still=True)
    except ValueError:
        if array.ndim == 1:
            raise
        return _clip_from_array(array, size, shrink_to)
    if size is not None:
        return _clip_from_array(to_array(image), size, None)
    return _Clip(to_array(image, shrink_to)[None], (1, image.height, image.width, 3))


def _clip_from_array(given: NDArray[Any], size: tuple[int, ...] | None, shrink_to: Target | None) -> _Clip:
    clip = _channels_last(given, size)
    if clip is None or not clip.size:
        raise ValueError(f"got {given.dtype.name} of shape {list(given.shape)}")
    _check_count(len(clip))
    levels = _as_levels(clip)
    if levels.shape[3] == 4 and levels[..., 3].max() <= 1:  # It is padding, or alpha from 0 to 1.
        raise ValueError("got a fourth channel that as alpha would hide everything; send the first three")
    if _needs_no_work(levels, shrink_to):
        frames = np.ascontiguousarray(levels)  # Else the event loop would make this copy, to send them.
    else:
        frames = np.stack([to_array(from_array(frame), shrink_to) for frame in levels])
    return _Clip(frames, (*levels.shape[:3], 3))


def _channels_last(array: NDArray[Any], size: tuple[int, ...] | None) -> NDArray[Any] | None:
    """A view [T, H, W, C]. Channels that come first must be three, as one or four might rather be grey frames."""
    if array.ndim not in (2, 3, 4):
        return None
    clip = array[None, :, :, None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    last = [clip] if clip.shape[3] in _CHANNELS else []
    first = [np.moveaxis(clip, axis, 3) for axis in (0, 1) if clip.shape[axis] == 3 and array.ndim > 2]
    last, first = ([each for each in readings if size in (None, each.shape[1:3])] for readings in (last, first))
    if not last and len(first) > 1:
        raise ValueError(f"got shape {list(array.shape)}, of which either of the first two axes may be the channels")
    return next(iter(last + first), None)


def _as_levels(clip: NDArray[Any]) -> NDArray[np.uint8]:
    """Another dtype is accepted only if its values are whole numbers from 0 to 255, and cannot be meant as 0 to 1."""
    if clip.dtype == np.uint8:
        return clip
    got = clip.dtype.name
    if clip.dtype.kind == "f" or (clip.dtype.kind in "iu" and clip.dtype.itemsize > 2):
        low = clip.min()
        high = clip.max()
        may_be_normalised = clip.dtype.kind == "f" and high <= 1
        if low >= 0 and high <= 255 and not may_be_normalised and ((levels := clip.astype(np.uint8)) == clip).all():
            return levels
        got += f" from {low:g} to {high:g}"
    raise ValueError(f"got {got}, whose scale is not known; convert it to levels from 0 to 255")


def _check_count(frames: int) -> None:
    if frames > MAX_FRAMES_A_STEP:
        raise ValueError(f"got {frames} frames, and a step takes at most {MAX_FRAMES_A_STEP}")
