"""Which thread decodes, converts and scales a request's pictures. It is chosen by their size, before they are decoded.

Small work shares asyncio's own threads with the encoding of live frames. Larger work has threads of its own, so it
delays only work of its own kind, and the memory that it takes is bounded.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.slices import T

SMALL_PIXELS = 1 << 20
_CAMERA_PIXELS = 1 << 23  # Four frames of 1920x1080.

_CAMERA_THREADS = ThreadPoolExecutor(2, "cameras")
_LARGE_IMAGE_THREAD = ThreadPoolExecutor(1, "large-images")


def total_pixels(counts: Iterable[int]) -> int:
    """Counting reads headers, so it stops as soon as the work is known to be large."""
    total = 0
    for count in counts:
        total += count
        if total > _CAMERA_PIXELS:
            break
    return total


def is_large(pixels: int, is_step: bool) -> bool:
    """A step may bring several cameras' frames, and must not wait for others' photos."""
    return pixels > (_CAMERA_PIXELS if is_step else SMALL_PIXELS)


async def run_on_image_thread(
    work: Callable[[], T], pixels: int, is_step: bool = False, is_wanted: Callable[[], bool] = lambda: True
) -> T:
    """Large work runs one piece at a time, oldest first. It is skipped if its client has gone while it waited."""

    def work_if_wanted() -> T:
        if not is_wanted():
            raise ClientGoneError
        return work()

    loop = asyncio.get_running_loop()
    if is_large(pixels, is_step):
        return await loop.run_in_executor(_LARGE_IMAGE_THREAD, work_if_wanted)
    threads: Executor | None = _CAMERA_THREADS if pixels > SMALL_PIXELS else None
    return await loop.run_in_executor(threads, work)


class ClientGoneError(ServiceError):
    def __init__(self) -> None:
        super().__init__(Code.BAD_MESSAGE, "the client hung up before its pictures were decoded")
