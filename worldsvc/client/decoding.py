"""A chunk's frames from the form in which they crossed the socket. Only `raw` needs no further package."""

import importlib.util
import io
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Frames: TypeAlias = NDArray[np.uint8]

_PACKAGES = {"jpeg": ("PIL", "pillow"), "h264": ("av", "av")}  # By extra: its module, and its name for pip.


def require_extra(extra: str, purpose: str) -> None:
    """Call it before asking the server, so that no step is made whose frames cannot be read."""
    if extra not in _PACKAGES:
        return
    module, package = _PACKAGES[extra]
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(f"{purpose} needs the client's extra `{extra}`: pip install {package}", name=module)


def decode_frames(encoded: Any) -> Frames:
    if isinstance(encoded, list):
        from PIL import Image

        return np.stack([np.asarray(Image.open(io.BytesIO(frame), formats=["JPEG"])) for frame in encoded])
    if isinstance(encoded, dict):
        import av

        with av.open(io.BytesIO(encoded["init"] + encoded["fragment"]), "r", format="mp4") as container:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).view(np.uint8)
    return np.array(encoded)  # A copy, because an array over a received message is read-only.
