"""Moving gigabytes through a file in pieces, so that neither memory nor unwritten pages pile up."""

import os
from collections.abc import Iterable, Iterator
from typing import IO

PIECE_BYTES = 16 << 20


def read_pieces(file: IO[bytes]) -> Iterator[bytes]:
    while piece := file.read(PIECE_BYTES):
        yield piece


def paced(pieces: Iterable[bytes | memoryview], file: IO[bytes]) -> Iterator[bytes | memoryview]:
    """For writing to `file`: wait for the disk between large pieces.

    Linux slows down every writer once too many pages are unwritten, and a sync may wait for all of them. Both would
    reach the journals of live sessions.
    """
    unsynced = 0
    for piece in pieces:
        if unsynced >= 2 * PIECE_BYTES:
            file.flush()
            os.fsync(file.fileno())
            unsynced = 0
        yield piece
        unsynced += len(piece)
