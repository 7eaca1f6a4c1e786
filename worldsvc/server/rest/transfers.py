"""Moving a session to another server, as one file.

The file may have gigabytes. Then even closing or deleting it takes seconds, so the event loop does neither.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from worldsvc.engine.engine import Engine
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.server.access import require_admin
from worldsvc.server.admin import owner_meant
from worldsvc.server.rest.uploads import in_background, stream_body
from worldsvc.server.sockets.replies import status
from worldsvc.server.sockets.robot_sessions import read_id

_PART_BYTES = 1 << 20
_SYNC_EVERY_BYTES = 32 << 20  # The kernel slows every writer, journals too, once much is waiting for the disk.


async def export_session(request: Request) -> Response:
    """The session as one file. It stays open here. The admin may export any key's, with `?owner=` as for closing."""
    engine: Engine = request.app.state.engine
    await engine.models()
    session = engine.registry.find(_exported_owner(request), request.path_params["id"])
    async with _scratch_file(engine) as path:
        await engine.export(session, path)
        file = path.open("rb")  # An open file stays readable after it is deleted.
    return _Download(file)


async def import_session(request: Request) -> Response:
    """Open a session from an exported file, which is the body. `?id=` names it; by default it gets a new id."""
    engine: Engine = request.app.state.engine
    session_id = read_id(request.query_params.get("id", secrets.token_hex(12)), "id")
    engine.registry.check_room(request.state.owner)
    free_disk = shutil.disk_usage(engine.folder).free
    limit = min(free_disk // 4, engine.settings.memory_budget.get("disk", free_disk))
    async with _scratch_file(engine) as path:
        await _write_file(path, stream_body(request, limit))
        session = await engine.import_session(request.state.owner, session_id, path)
    return JSONResponse(status(session))


def _exported_owner(request: Request) -> str:
    session_id = request.path_params["id"]
    caller: str = request.state.owner
    if request.query_params.get("owner", caller) != caller:
        require_admin(request)
    has_own = "owner" not in request.query_params and caller in request.app.state.engine.registry.owners_of(session_id)
    return owner_meant(request, session_id) if request.state.is_admin and not has_own else caller


class _Download(StreamingResponse):
    """Sends a file and then closes it, even if the client hangs up first."""

    def __init__(self, file: BinaryIO) -> None:
        headers = {"Content-Length": str(os.fstat(file.fileno()).st_size)}
        parts = iter(lambda: file.read(_PART_BYTES), b"")  # Starlette runs a plain iterator on a thread.
        super().__init__(parts, headers=headers, media_type="application/zip")
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await in_background(self._file.close)


@contextlib.asynccontextmanager
async def _scratch_file(engine: Engine) -> AsyncIterator[Path]:
    try:
        folder = await in_background(lambda: tempfile.mkdtemp(prefix="transfer-", dir=engine.folder))
        try:
            yield Path(folder, "session")
        finally:
            await in_background(lambda: shutil.rmtree(folder, ignore_errors=True))
    except OSError as error:
        raise ServiceError(Code.STORAGE, f"the file cannot be stored: {error.strerror}") from error


async def _write_file(path: Path, pieces: AsyncIterator[bytes]) -> None:
    file = await in_background(lambda: path.open("wb"))
    try:
        unsynced = 0
        async for piece in pieces:
            await in_background(file.write, piece)
            unsynced += len(piece)
            if unsynced >= _SYNC_EVERY_BYTES:
                await in_background(os.fsync, file.fileno())
                unsynced = 0
    finally:
        await in_background(file.close)


ROUTES = [
    Route("/v1/sessions/import", import_session, methods=["POST"]),
    Route("/v1/sessions/{id:path}/export", export_session),
]
