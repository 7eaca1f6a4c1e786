"""A chunk's frames in the forms that the session protocol offers. Each chunk decodes on its own.

PyAV is imported only where it is used, so that raw and JPEG frames work on a machine without it.
"""

import importlib
import io
import logging
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from worldsvc.protocol.codec import FrameFormat

if TYPE_CHECKING:
    from av.container import OutputContainer

log = logging.getLogger(__name__)

Frames: TypeAlias = NDArray[np.uint8]

_JPEG_QUALITY = 90
# One fragment for the whole chunk, whose timestamps go on from the previous chunk's.
_FRAGMENTED = {"movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer"}


def load_codecs() -> None:
    """A server calls this when it starts, so that no client's chunk waits for the import."""
    try:
        importlib.import_module("av")
    except ImportError as error:
        log.warning("requests for MP4, H.264 or audio will fail, because PyAV cannot be imported: %s", error)
    try:
        importlib.import_module("pillow_heif").register_heif_opener()
    except ImportError as error:
        log.warning("HEIC pictures will be refused, because pillow-heif cannot be imported: %s", error)


def encode_frames(frames: Frames, form: FrameFormat, fps: float, first_frame: int) -> Any:
    """`first_frame` counts the session's earlier frames."""
    if form == "jpeg":
        return [jpeg(frame) for frame in frames]
    return _fragment(frames, fps, first_frame) if form == "h264" else frames


def jpeg(frame: Frames) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return file.getvalue()


class H264Track:
    """Writes frames to a container in the form that browsers play: 4:2:0, tagged as BT.709."""

    def __init__(self, container: "OutputContainer", fps: float, options: dict[str, str]) -> None:
        self._container = container
        self._stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "18", **options})
        self._stream.pix_fmt = "yuv420p"
        codec = self._stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = codec.color_range = 1

    def write(self, frames: Frames, first_frame: int) -> None:
        import av

        if not self._stream.codec_context.is_open:
            self._stream.height, self._stream.width = frames.shape[1:3]
        for number, pixels in enumerate(frames, first_frame):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709"
            )
            frame.pts = number
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())


def _fragment(frames: Frames, fps: float, first_frame: int) -> dict[str, Any]:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4", options=_FRAGMENTED | {"avoid_negative_ts": "disabled"}) as container:
        track = H264Track(container, fps, {"preset": "veryfast", "tune": "zerolatency"})
        track.write(frames, first_frame)
        track.finish()
    data = file.getvalue()
    split = 0
    while data[split + 4 : split + 8] != b"moof":  # Each box begins with its length and its name.
        split += int.from_bytes(data[split : split + 4])
    profile = data[data.index(b"avcC") + 5 :][:3]
    return {"codec": f"avc1.{profile.hex()}", "init": data[:split], "fragment": data[split:]}
