"""Keys that robot clients use for inputs which the model knows under other names."""

import re
from collections.abc import Collection
from typing import Any

_EXTERIOR_CAMERA = re.compile(r"(observation/exterior_image_)(\d)(_\w+)")


class RobotKeys:
    """Of one connection."""

    def __init__(self, inputs: Collection[str]) -> None:
        self._inputs = inputs
        self.counts_from_one = False  # As RoboArena's evaluator does for the exterior cameras.

    def translate(self, request: dict[Any, Any]) -> dict[Any, Any]:
        return self._with_prompt(self._with_cameras_from_zero(request))

    def _with_cameras_from_zero(self, request: dict[Any, Any]) -> dict[Any, Any]:
        """Camera 1 alone could be either, so it goes by the last request that was clear."""
        cameras = [match for key in request if isinstance(key, str) and (match := _EXTERIOR_CAMERA.fullmatch(key))]
        lowered = {camera[0]: f"{camera[1]}{int(camera[2]) - 1}{camera[3]}" for camera in cameras}
        if any(camera[2] == "0" for camera in cameras):
            self.counts_from_one = False
        elif any(key not in self._inputs and lower in self._inputs for key, lower in lowered.items()):
            self.counts_from_one = True
        if not self.counts_from_one:
            return request
        return {lowered.get(key, key): value for key, value in request.items()}

    def _with_prompt(self, request: dict[Any, Any]) -> dict[Any, Any]:
        """A model with keys such as `video.top` was trained with its prompt under one such as `annotation.task`."""
        if request.get("prompt") is not None or not any(name.startswith("video.") for name in self._inputs):
            return request
        annotations = (value for key, value in request.items() if isinstance(key, str) and "annotation" in key)
        return request | {"prompt": next(annotations, None)}
