"""Camera paths, on the host in float64. A pose is a camera-to-world matrix [4, 4]: x right, y down, z forward."""

import itertools
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

_MAX_PITCH = 85  # Degrees.
_STRIDE = 0.05  # How far a held key moves in one video frame.


def walk(pose: Array, pitch: float, moves: Array) -> tuple[Array, float]:
    """Each move's pose, and the last pitch. A move is strides forward and right, and degrees up and right."""
    path = []
    for forward, right, tilt, turn in moves:
        if abs(pitch + tilt) > _MAX_PITCH:
            tilt = 0
        pitch += float(tilt)
        pose = pose.copy()
        pose[:3, :3] = _rotation([0, 1, 0], np.radians(turn)) @ pose[:3, :3] @ _rotation([1, 0, 0], np.radians(tilt))
        pose[:3, 3] += _STRIDE * (forward * _level(pose[:3, 2]) + right * _level(pose[:3, 0]))
        path.append(pose)
    return np.reshape(path, (-1, 4, 4)), pitch


def resample(path: Array, count: int) -> Array:
    """So many poses at even intervals, from the path's first to its last."""
    places = np.linspace(0, len(path) - 1, count)
    return np.stack([_between(path[int(place)], path[int(np.ceil(place))], place % 1) for place in places])


def longest_step(path: Array) -> float:
    return float(np.linalg.norm(np.diff(path[:, :3, 3], axis=0), axis=1).max(initial=0))


def steps_along(path: Array, unit: float) -> Array:
    """From each pose to the next, in the axes of the first of the two. Lengths are in `unit`s, and at most 1."""
    steps = np.tile(np.eye(4), (len(path) - 1, 1, 1))
    for step, (before, after) in zip(steps, itertools.pairwise(path), strict=True):
        into_camera = before[:3, :3].T
        offset = into_camera @ (after[:3, 3] - before[:3, 3])
        step[:3, :3] = into_camera @ after[:3, :3]
        step[:3, 3] = offset / max(unit, np.linalg.norm(offset)) if unit else 0
    return steps


def _between(first: Array, second: Array, share: float) -> Array:
    """The position moves along a line, and the rotation along the shortest arc."""
    turn = first[:3, :3].T @ second[:3, :3]
    axis = np.linalg.svd(turn - np.eye(3)).Vh[-1]  # The direction that the turn leaves as it is.
    sine = axis @ (turn - turn.T)[[2, 0, 1], [1, 2, 0]] / 2
    angle = np.arctan2(sine, (turn.trace() - 1) / 2)
    pose = first + share * (second - first)
    pose[:3, :3] = first[:3, :3] @ _rotation(axis, share * angle)
    return pose


def _rotation(axis: list[int] | Array, radians: float) -> Array:
    """Rodrigues' formula, for an axis of length 1."""
    cross = np.cross(np.eye(3), axis)
    result: Array = np.eye(3) + np.sin(radians) * cross + (1 - np.cos(radians)) * cross @ cross
    return result


def _level(direction: Array) -> Array:
    flat = direction * [1, 0, 1]
    result: Array = flat / (np.linalg.norm(flat) + 1e-6)
    return result
