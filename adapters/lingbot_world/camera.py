"""A session's camera, and how each chunk's inputs move it."""

import numpy as np

from worldsvc.adapters.lingbot_world import poses
from worldsvc.adapters.lingbot_world.poses import Array
from worldsvc.sdk import Control, Field, Item, SessionView, Values, bad_input
from worldsvc.sdk.wan import FRAMES_PER_LATENT

INTRINSICS = (500.0, 500.0, 416.0, 240.0)
WALKING_UNIT = 0.2  # What a held key moves in one latent frame, so that walking is the model's full speed.
_KEY_DEGREES = 2  # How far a held key turns in one video frame.
_KEYS = {
    "forward": ("KeyW",),
    "left": ("KeyA",),
    "back": ("KeyS",),
    "right": ("KeyD",),
    "look_up": ("KeyI", "ArrowUp"),
    "look_left": ("KeyJ", "ArrowLeft"),
    "look_down": ("KeyK", "ArrowDown"),
    "look_right": ("KeyL", "ArrowRight"),
}
_AXES = (
    Control(name="pitch", pointer="up", scale=_KEY_DEGREES),
    Control(name="yaw", pointer="right", scale=_KEY_DEGREES),
)

CONTROLS = {
    "keyboard": Field(
        kind="keys",
        shape=(len(_KEYS),),
        per_frame=True,
        controls=tuple(Control(name=name, keys=codes) for name, codes in _KEYS.items()),
    ),
    "mouse": Field(kind="array", shape=(2,), per_frame=True, controls=_AXES, limit=20, about="degrees in each frame"),
}
POSES = Field(kind="pose", shape=(4, 4), per_frame=True, about="camera to world: each frame's, or where the chunk ends")
START = {
    "intrinsics": Field(kind="array", shape=(4,), about="fx, fy, cx and cy, in the pixels of an 832x480 picture"),
    "unit": Field(kind="array", shape=(1,), about="the distance in 4 frames that is the model's full speed"),
}


class Camera(SessionView):
    """The model sees only its steps, one for each latent frame. Its numbers are few, and are kept as plain lists."""

    intrinsics: Item[list[float]] = Item()
    unit: Item[float] = Item(name="camera_unit")
    pitch: Item[float] = Item(float, name="camera_pitch")
    _pose: Item[list[list[float]]] = Item(list, name="camera_pose")  # Empty until the camera has been placed.
    _steps: Item[list[list[list[float]]]] = Item(name="camera_steps")

    @property
    def steps(self) -> Array:
        """Of the newest chunk: [frames, 4, 4]."""
        return np.array(self._steps)

    def start(self, inputs: Values, default_unit: float) -> None:
        self.intrinsics = [float(number) for number in inputs.get("intrinsics", INTRINSICS)]
        self.unit = float(np.squeeze(inputs.get("unit", default_unit)))
        if min(self.intrinsics[:2]) < 1:
            raise bad_input("intrinsics", "the focal lengths are in pixels, such as 500, and must be at least 1")
        if self.unit < 0:
            raise bad_input("unit", "a distance cannot be negative")

    def walk(self, inputs: Values, frames: int) -> None:
        """Move by keys and mouse, through a chunk of so many video frames. A row leads to the frame that it is for."""
        moves = frames - frames % FRAMES_PER_LATENT  # Nothing leads to a stream's first frame.
        keys, mouse = (_rows(name, inputs, frames, moves) for name in CONTROLS)
        forward, left, back, right, look_up, look_left, look_down, look_right = keys.T
        tilt = _KEY_DEGREES * (look_up - look_down) + mouse[:, 0]
        turn = _KEY_DEGREES * (look_right - look_left) + mouse[:, 1]
        start = self._pose_or(np.eye(4))
        path, self.pitch = poses.walk(start, self.pitch, np.stack([forward - back, right - left, tilt, turn], axis=1))
        self.follow(_of_latent_frames(np.concatenate([[start], path])[-frames:]), start)

    def move_to(self, given: Array | None, frames: int) -> None:
        """Move through a pose for each of so many video frames, or evenly to a single one. Without any, stay."""
        latent_frames = -(-frames // FRAMES_PER_LATENT)
        if given is None:
            self._steps = np.tile(np.eye(4), (latent_frames, 1, 1)).tolist()
        elif given.ndim == 2:
            self.follow(poses.resample(np.stack([self._pose_or(given), given]), 1 + latent_frames)[1:])
        elif len(given) == frames:
            self.follow(_of_latent_frames(given), given[0])
        else:
            raise bad_input("poses", f"expected one, or one for each of this chunk's {frames} frames; got {len(given)}")

    def follow(self, path: Array, start: Array | None = None) -> None:
        """Take a pose for each latent frame. A camera that has not been placed begins at `start`, or at the first."""
        before = self._pose_or(path[0] if start is None else start)
        self._steps = poses.steps_along(np.concatenate([[before], path]), self.unit).tolist()
        self._pose = path[-1].tolist()

    def _pose_or(self, default: Array) -> Array:
        return np.array(self._pose) if self._pose else default


def _of_latent_frames(path: Array) -> Array:
    """A latent frame has the pose of its last video frame."""
    return path[(len(path) - 1) % FRAMES_PER_LATENT :: FRAMES_PER_LATENT]


def _rows(name: str, inputs: Values, frames: int, moves: int) -> Array:
    """One for each move."""
    rows = inputs.get(name, np.zeros(CONTROLS[name].shape))
    if rows.ndim == 1:
        return np.tile(rows, (moves, 1))
    if len(rows) not in (frames, moves):
        raise bad_input(name, f"expected one row, or one for each of this chunk's {frames} frames; got {len(rows)}")
    result: Array = rows[len(rows) - moves :]
    return result
