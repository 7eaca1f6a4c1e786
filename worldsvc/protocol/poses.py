"""A camera's poses and intrinsics, as people have them: arrays, JSON, or NumPy's files."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.protocol.arrays import as_array
from worldsvc.protocol.errors import one_line
from worldsvc.protocol.parsing import read_json

MAX_POSES = 8192
_TOLERANCE = 0.01  # So that a pose may be typed with three decimals.


def check_poses(poses: NDArray[np.float64]) -> NDArray[np.float64]:
    """Raises ValueError unless each matrix [4, 4] is a rotation and a position."""
    matrices = poses.reshape(-1, 4, 4)
    rotations = matrices[:, :3, :3]
    faults = {
        "does not end with the row 0, 0, 0, 1; it may be transposed": _differs(matrices[:, 3:], np.eye(4)[3]),
        "has a rotation that also scales or shears": _differs(rotations @ rotations.swapaxes(1, 2), np.eye(3)),
        "is mirrored; the axes are x right, y down and z forward": np.linalg.det(rotations) < 0,
    }
    for fault, is_faulty in faults.items():
        if is_faulty.any():
            raise ValueError(f"pose {is_faulty.argmax()} {fault}")
    return poses


def read_path(value: object) -> Any:
    """Poses [N, 4, 4], as lists."""
    path = _read_numbers(value)
    if path.shape[1:] != (4, 4) or not 0 < len(path) <= MAX_POSES:
        raise ValueError(f"expected the shape [N, 4, 4], with at most {MAX_POSES} poses; got {list(path.shape)}")
    return check_poses(path).tolist()


def read_intrinsics(value: object) -> Any:
    """fx, fy, cx and cy. Files have a row of them for each frame, of which models read the first."""
    rows = np.atleast_2d(_read_numbers(value))
    if rows.shape[1:] != (4,) or not len(rows):
        raise ValueError(f"expected fx, fy, cx and cy, or rows of them; got the shape {list(rows.shape)}")
    if rows[0, :2].min() < 1:
        raise ValueError("the focal lengths are in pixels, such as 500, and must be at least 1")
    return rows[0].tolist()


def _read_numbers(value: object) -> NDArray[np.float64]:
    try:
        if isinstance(value, bytes) and value.startswith(np.lib.format.MAGIC_PREFIX):
            array = np.load(io.BytesIO(value), allow_pickle=False)
        else:
            array = as_array(read_json(value) if isinstance(value, str | bytes) else value)
    except Exception as error:  # A damaged header makes NumPy's parser raise errors of many kinds.
        raise ValueError(f"expected numbers, as JSON or in a .npy file: {one_line(error)}") from error
    if array.dtype.kind not in "iuf" or not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ValueError("expected finite numbers")
    return np.asarray(array, np.float64)


def _differs(matrices: NDArray[np.float64], expected: NDArray[np.float64]) -> NDArray[np.bool_]:
    differs: NDArray[np.bool_] = np.abs(matrices - expected).max(axis=(1, 2)) > _TOLERANCE
    return differs
