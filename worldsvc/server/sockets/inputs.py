"""Validating a socket's inputs off the event loop, with a bound on the decoded frames that wait for a worker."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from worldsvc.engine.image_threads import SMALL_PIXELS, is_large, run_on_image_thread, total_pixels
from worldsvc.protocol.description import Field
from worldsvc.server.sockets.socket import Socket
from worldsvc.server.validation import pixels_to_convert, validate

# Unlike an `image`, `frames` may still be large when they are valid. So few requests may hold such frames at once.
_ROOM_FOR_LARGE_FRAMES = asyncio.Semaphore(2)


class Inputs(dict[str, Any]):
    """Valid inputs, by name."""

    has_large_frames = False


@contextlib.asynccontextmanager
async def validated(
    given: Mapping[str, Any], fields: Mapping[str, Field], socket: Socket, is_step: bool
) -> AsyncIterator[Inputs]:
    """Stay in the block until the worker has used the inputs. The next request's large frames wait for that."""
    pixels, clean = await asyncio.to_thread(_validate_if_small, given, fields)
    if clean is not None:
        yield Inputs(clean)
        return
    has_frames = any(field.kind == "frames" and given.get(name) is not None for name, field in fields.items())
    has_large_frames = has_frames and is_large(pixels, is_step)
    async with _ROOM_FOR_LARGE_FRAMES if has_large_frames else contextlib.nullcontext():
        work = partial(validate, given, fields)
        inputs = Inputs(await run_on_image_thread(work, pixels, is_step, is_wanted=lambda: socket.connected))
        inputs.has_large_frames = has_large_frames
        try:
            yield inputs
        finally:
            if has_large_frames:
                inputs.clear()  # Else they would last while the reply is sent, which a slow client can drag out.


def _validate_if_small(given: Mapping[str, Any], fields: Mapping[str, Field]) -> tuple[int, dict[str, Any] | None]:
    """Counting and validating are one call, so that an ordinary step changes threads only once."""
    pixels = total_pixels(pixels_to_convert(given, fields))
    return pixels, validate(given, fields) if pixels <= SMALL_PIXELS else None
