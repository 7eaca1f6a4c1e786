"""A served model's `play` mode, in Gymnasium's terms."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from worldsvc.client.asynchronous import AsyncSession
from worldsvc.client.blocking import Client
from worldsvc.client.decoding import Frames
from worldsvc.media.scaling import fit
from worldsvc.protocol.errors import Code, ServiceError

Start: TypeAlias = Frames | Callable[[np.random.Generator], Frames]


class Playable:
    """An action is the model's `actions`. For a game, it is a dict with its keys and its mouse."""

    def __init__(self, client: Client, model: str | None, start: Start) -> None:
        playable = [each for each in client.models if "play" in each["modes"] and model in (None, each["name"])]
        if not playable:
            raise ServiceError(Code.UNKNOWN_MODEL, f"the server has no model{f' {model!r}' if model else ''} to play")
        self.model: str = playable[0]["name"]
        self._start = start
        mode = playable[0]["modes"]["play"]
        self._controls = {name: each for name, each in mode["inputs"].items() if each["kind"] in ("array", "keys")}
        if not self._controls:
            raise ServiceError(Code.UNSUPPORTED, f"{self.model} takes no actions, so it cannot be an environment")
        self._frame_shape = tuple(mode["outputs"]["frames"]["shape"])
        self.observation_space = spaces.Box(0, 255, self._frame_shape, np.uint8)
        by_name = {name: _space(field) for name, field in self._controls.items()}
        self.action_space: spaces.Space[Any] = by_name["actions"] if "actions" in by_name else spaces.Dict(by_name)

    def draw_start(self, random: np.random.Generator) -> tuple[dict[str, Any], Frames]:
        """The arguments of a session's `open` or `reset`, and the first observation."""
        image = self._start(random) if callable(self._start) else self._start
        return {"image": image, "seed": int(random.integers(1 << 31))}, fit(image, *self._frame_shape[:2]).copy()

    def inputs(self, action: Any) -> dict[str, Any]:
        if isinstance(action, Mapping):
            return {name: self._as_row(name, value) for name, value in action.items()}
        actions = np.asarray(action, np.float32)
        shape = self.action_space.shape or ()
        return {"actions": np.broadcast_to(actions, shape) if actions.shape == shape[1:] else actions}

    def _as_row(self, name: str, value: Any) -> Any:
        field = self._controls.get(name, {})
        return np.arange(field["shape"][0]) == value if field.get("one_hot") else value


async def take_over(inherited: AsyncSession) -> AsyncSession:
    """A fork for a forked process to go on in. The parent must not have stepped, reset or closed its session since."""
    changed = ResetNeeded("the parent process has changed this environment since the fork; call reset()")
    try:
        fork = await inherited.fork()
    except ServiceError as error:
        if error.code == Code.UNKNOWN_SESSION:
            raise changed from error
        raise
    if (fork._position.epoch, fork._position.next_step) != (inherited._position.epoch, inherited._position.next_step):
        await fork.close()
        raise changed
    return fork


def _space(field: dict[str, Any]) -> spaces.Space[Any]:
    shape = tuple(field["shape"])
    if field["kind"] == "keys":
        return spaces.Discrete(shape[0]) if field["one_hot"] else spaces.MultiBinary(shape[0])
    if field["controls"] and not field["bounds"]:  # As far as a player can move each.
        scales = np.array([control["scale"] for control in field["controls"]], np.float32)
        return spaces.Box(-scales, scales, shape, np.float32)
    low, high = field["bounds"] or (-np.inf, np.inf)
    return spaces.Box(low, high, shape, np.float32)
