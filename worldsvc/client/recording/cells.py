"""The table's values. What is too large for it is kept in the folder, and its cell says where."""

import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from worldsvc.client.decoding import Frames

_LARGEST_IN_A_CELL = 4096  # Numbers.
# RGB with no loss, so that a replay can be compared with it exactly. In fragments, so that a crash leaves it readable.
_ENCODING = {"qp": "0", "preset": "ultrafast", "tune": "zerolatency"}
_CONTAINER = {"movflags": "empty_moov+frag_every_frame", "flush_packets": "1"}


class CellWriter:
    def __init__(self, folder: Path, fps: float) -> None:
        self._folder = folder
        self._fps = Fraction(fps).limit_denominator(1001)
        self._videos: dict[str, _VideoWriter] = {}
        self._numbers = itertools.count()

    def line(self, row: dict[str, Any]) -> str:
        return json.dumps(row, default=self._cell) + "\n"

    def add_frames(self, file: str, frames: Frames) -> dict[str, Any]:
        """Returns their cell."""
        if file not in self._videos:
            self._videos[file] = _VideoWriter(self._folder / file, self._fps, *frames.shape[1:3])
        return {"video": file, "first": self._videos[file].write(frames), "count": len(frames)}

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    def _cell(self, value: bytes | np.ndarray[Any, Any]) -> object:
        if isinstance(value, np.ndarray) and value.size <= _LARGEST_IN_A_CELL and value.dtype != np.uint8:
            return value.tolist()
        file = self._folder / f"value-{next(self._numbers):06}"
        if isinstance(value, bytes):
            file.with_suffix(".bin").write_bytes(value)
            return {"file": f"{file.name}.bin"}
        np.save(file, value)
        return {"file": f"{file.name}.npy"}


class _VideoWriter:
    def __init__(self, file: Path, fps: Fraction, height: int, width: int) -> None:
        import av

        self._container = av.open(str(file), "w", format="mp4", options=_CONTAINER)
        self._stream: Any = self._container.add_stream("libx264rgb", fps, _ENCODING)
        self._stream.height = height
        self._stream.width = width
        self._stream.pix_fmt = "rgb24"
        self._count = 0

    def write(self, frames: Frames) -> int:
        """Returns the number of the first."""
        import av

        first = self._count
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.array(pixels), format="rgb24")
            frame.pts = self._count
            self._count += 1
            self._container.mux(self._stream.encode(frame))
        return first

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


class CellReader(ExitStack):
    """Rows must be read in their order, because each video is decoded once, from its start."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._videos: dict[str, Iterator[tuple[int, Any]]] = {}

    def row(self, line: str) -> Any:
        """Raises ValueError, LookupError or OSError if it cannot be read."""
        return json.loads(line, object_hook=self._value)

    def _value(self, cell: dict[str, Any]) -> object:
        if cell.keys() == {"file"}:
            file = self._path(cell["file"])
            return np.load(file, allow_pickle=False) if file.suffix == ".npy" else file.read_bytes()
        if cell.keys() == {"video", "first", "count"}:
            return self._frames(cell["video"], cell["first"], cell["count"])
        return cell

    def _frames(self, file: str, first: int, count: int) -> Frames:
        import av

        if file not in self._videos:
            container = self.enter_context(av.open(self.enter_context(self._path(file).open("rb")), "r", format="mp4"))
            self._videos[file] = enumerate(container.decode(video=0))
        wanted = (frame for number, frame in self._videos[file] if number >= first)
        frames = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(wanted, count)]
        if len(frames) < count:
            raise ValueError(f"{file} ends before frame {first + count}")
        return np.stack(frames)

    def _path(self, name: str) -> Path:
        """A recording may come from anyone, so only its own folder is read."""
        return self._folder / Path(name).name
