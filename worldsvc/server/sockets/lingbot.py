"""The dialect of LingBot-VA's RoboTwin and LIBERO clients. Each connection has one episode at a time."""

import time
from typing import Any

import numpy as np

from worldsvc.protocol.arrays import as_array
from worldsvc.protocol.errors import bad_input, brief
from worldsvc.server.sockets.inputs import validated
from worldsvc.server.sockets.robot import OpenPiConnection
from worldsvc.server.validation import validate


class LingBotConnection(OpenPiConnection):
    """A reset gives the prompt. Then predictions and commits take turns."""

    _mode = "half_rounds"
    _prompt: str | None = None  # None until the first reset.
    _has_predicted = False  # In this episode.
    _has_committed = False

    async def _on_request(self, request: dict[str, Any]) -> None:
        started = time.perf_counter()
        outputs: dict[str, Any] = {}
        if _is_set(request, "reset"):
            await self._reset(request)
        elif self._prompt is None:
            raise bad_input("reset", "an episode begins with a request that has `reset` true, and the prompt")
        elif _is_set(request, "compute_kv_cache"):
            await self._step(self._clips(request) | {"executed": self._executed(request), "commit": True})
            self._has_committed = True
        else:
            outputs = await self._predict(request)
        timing = self._server_timing(1000 * (time.perf_counter() - started))
        await self._socket.send(self._socket.pack({**outputs, "server_timing": timing}))

    async def _reset(self, request: dict[str, Any]) -> None:
        field = self._model.modes[self._mode].inputs["prompt"].model_copy(update={"required": True})
        self._prompt = validate(request, {"prompt": field})["prompt"]
        self._has_predicted = self._has_committed = False
        await self._sessions.reset(None)

    async def _predict(self, request: dict[str, Any]) -> dict[str, Any]:
        """The clients send the episode's first frame with every prediction. Only the first one reads it."""
        if self._has_predicted and not self._has_committed:
            raise bad_input("compute_kv_cache", "an episode's first prediction must be followed by a commit or a reset")
        outputs = await self._step({} if self._has_predicted else self._clips(request))
        self._has_predicted = True
        return outputs

    async def _step(self, given: dict[str, Any]) -> dict[str, Any]:
        fields = self._model.modes[self._mode].inputs
        async with validated(given | {"prompt": self._prompt}, fields, self._socket, is_step=True) as inputs:
            return (await self._sessions.step(None, inputs)).outputs

    def _clips(self, request: dict[str, Any]) -> dict[str, Any]:
        """`obs` is a map from camera to frame, or a list of such maps."""
        given = request.get("obs")
        moments = [given] if isinstance(given, dict) else [] if given is None else given
        if not isinstance(moments, list) or not all(isinstance(moment, dict) for moment in moments):
            raise bad_input("obs", f"expected a map from camera to frame, or a list of such maps; got {brief(given)}")
        cameras = self._model.modes[self._mode].cameras
        clips = {camera: [moment[camera] for moment in moments if camera in moment] for camera in cameras}
        return {camera: clip for camera, clip in clips.items() if clip}

    def _executed(self, request: dict[str, Any]) -> np.typing.NDArray[Any]:
        """Despite its name, `state` holds actions, as [channels, latent frames, control steps]."""
        channels, _, steps = self._model.modes[self._mode].outputs["action"].shape
        expected = f"expected the executed actions, of shape [{channels}, frames, {steps}]"
        try:
            actions = as_array(request.get("state"))
        except ValueError as error:
            raise bad_input("state", f"{expected}; {error}") from error
        if actions.ndim != 3 or (actions.shape[0], actions.shape[2]) != (channels, steps):
            raise bad_input("state", f"{expected}; got {list(actions.shape)}")
        return actions.reshape(channels, -1).T


def _is_set(request: dict[str, Any], flag: str) -> bool:
    value = request.get(flag)
    if not isinstance(value, int | None):
        raise bad_input(flag, f"expected true or false; got {brief(value)}")
    return bool(value)
