"""Starting and stopping the server."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Iterator

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp

from worldsvc import allocator, privacy
from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.engine.stats import StatsCollector
from worldsvc.media.encoding import load_codecs
from worldsvc.protocol.codec import MAX_MESSAGE_BYTES
from worldsvc.protocol.errors import StartupError, one_line
from worldsvc.server.access import check_exposure
from worldsvc.server.app import create_app
from worldsvc.server.connections import limited_http
from worldsvc.server.sockets.pings import PingingWebSocket
from worldsvc.settings import Settings
from worldsvc.storage.state_folder import state_folder

log = logging.getLogger(__name__)

_GRACE_S = 3
_SWEEP_EVERY_S = 0.5
_TRIM_EVERY_S = 5


class _Server(uvicorn.Server):
    engine_task: asyncio.Task[None]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine_task.cancel()  # This ends the steps that the handlers are waiting for.
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own version raises the signal again on exit, which would end us before the workers are stopped."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.handle_exit, number, None)
        yield


async def serve(settings: Settings) -> None:
    """Returns after SIGINT or SIGTERM. The port opens first, so `/healthz` answers while the models load."""
    check_exposure(settings)
    privacy.keep_files_private()
    _raise_open_file_limit()
    allocator.keep_freed_memory(blocks_up_to=16 << 20, total=32 << 20)
    allocator.use_one_heap()
    load_codecs()
    await run_in_threadpool(int)  # The first call imports a library, for which no live step should wait.
    with _listen(settings) as listener, state_folder(settings) as folder:
        engine = Engine(settings, folder)
        jobs = JobQueue(engine, folder / "jobs")
        stats = StatsCollector(engine, jobs)
        server = _Server(_configure(create_app(engine, jobs, stats), settings))
        engine_task = asyncio.create_task(engine.run())
        engine_task.add_done_callback(lambda _: setattr(server, "should_exit", True))
        server.engine_task = engine_task
        background_tasks = [
            asyncio.create_task(_announce(engine, listener)),
            asyncio.create_task(jobs.run()),
            asyncio.create_task(stats.run()),
            asyncio.create_task(_expire(engine, jobs)),
            asyncio.create_task(_return_freed_memory()),
        ]
        try:
            await server.serve([listener])
        finally:
            for task in (engine_task, *background_tasks):
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*background_tasks, return_exceptions=True)
            with contextlib.suppress(asyncio.CancelledError):
                await engine_task


def _configure(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=limited_http(settings.max_connections),
        ws=PingingWebSocket,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # It would compress frames on the event loop.
        ws_ping_timeout=None,  # A robot's blocking client cannot answer pings between two requests.
        timeout_graceful_shutdown=_GRACE_S,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"cannot use --tls-cert {settings.tls_cert} with its key: {one_line(error)}") from error
    if config.ssl is not None:
        # websockets' sync client can hang if a TLS session ticket arrives during its first write.
        config.ssl.num_tickets = 0
    return config


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 would be reached before --max-connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


async def _expire(engine: Engine, jobs: JobQueue) -> None:
    while True:
        try:
            await engine.expire()
            await jobs.expire()
        except OSError as error:
            log.error("something that has expired cannot be removed: %s", error)
        await asyncio.sleep(_SWEEP_EVERY_S)


async def _return_freed_memory() -> None:
    """Buffers of many sizes leave holes in the heap, which would stay resident and add up over hours."""
    while True:
        await asyncio.sleep(_TRIM_EVERY_S)
        allocator.release_freed_memory()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(
            f"cannot listen on {settings.host}:{settings.port}: {reason}; see --host and --port"
        ) from error
    # Accepted sockets inherit this. Without it, a reply written in two parts can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _announce(engine: Engine, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    await engine.loras.started.wait()
    names = ", ".join(model.name for model in engine.pool.models)
    workers = [replica.worker for replica in engine.pool.replicas if replica.worker]
    devices = ", ".join(rank.info.device for worker in workers for rank in worker.ranks)
    scheme = "https" if engine.settings.tls_cert else "http"
    address = f"[{host}]" if ":" in host else host
    log.info("serving %s on %s at %s://%s:%d", names, devices, scheme, address, port)
