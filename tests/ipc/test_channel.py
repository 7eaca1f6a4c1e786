"""Both ends of the channel, on real sockets in one process."""

import asyncio
import contextlib
import dataclasses
import gc
import re
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from worldsvc.ipc import jobs, messages, sessions
from worldsvc.ipc.channel import SHARED_FROM_BYTES, Channel, read_message
from worldsvc.ipc.messages import Measurements, Message, Request
from worldsvc.ipc.sessions import StepOutput

MEASUREMENTS = Measurements(stages={"denoise": 1.5}, steps=[1.5], skipped=0, peak_bytes=7)


@contextlib.asynccontextmanager
async def connected():
    """Gives a function that sends a step's outputs from the worker's end, and returns what the server's end reads."""

    async def cross(outputs):
        await asyncio.to_thread(channel.send, 3, StepOutput(outputs, MEASUREMENTS))
        call, reply = await read_message(reader, our_segments)
        assert call == 3 and reply.measurements == MEASUREMENTS
        return reply.outputs

    ours, theirs = socket.socketpair()
    our_segments, their_segments = socket.socketpair()
    channel = Channel(theirs, their_segments)
    reader, writer = await asyncio.open_connection(sock=ours)
    with theirs, our_segments, their_segments:
        yield cross
    writer.close()
    await writer.wait_closed()


def segments():
    """A Python that was built without memfd uses files that have no name."""
    return len(re.findall(r" r--s .* \(deleted\)$", Path("/proc/self/maps").read_text(), re.M))


async def test_large_arrays_cross_in_shared_memory_that_goes_with_its_last_user():
    arrays = {"small": np.arange(9), "large": np.arange(SHARED_FROM_BYTES, dtype=np.int32), "second": np.ones(1 << 18)}
    gc.collect()
    descriptors = psutil.Process().num_fds()
    async with connected() as cross:
        received = await cross(arrays)
    np.testing.assert_equal(received, arrays)
    assert segments() == 2
    del received
    gc.collect()
    assert segments() == 0
    assert psutil.Process().num_fds() == descriptors


async def test_a_message_that_cannot_be_sent_leaves_no_array_behind_for_the_next():
    async with connected() as cross:
        with pytest.raises(TypeError):
            await cross({"frames": np.zeros(SHARED_FROM_BYTES, np.uint8), "other": object()})
        received = await cross({"frames": np.ones(SHARED_FROM_BYTES, np.uint8)})
    assert received["frames"].all()


def test_no_two_messages_share_a_name():
    """The name is all that the other end knows a message by."""
    classes = {
        each for module in (jobs, messages, sessions) for each in vars(module).values() if isinstance(each, type)
    }
    sendable = [
        each for each in classes if issubclass(each, Message) and each not in (Message, Request, messages.Interim)
    ]
    assert len(sendable) > 20
    for kind in sendable:
        assert dataclasses.is_dataclass(kind)
        assert Message.classes[kind.__name__] is kind
