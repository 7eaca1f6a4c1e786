"""The queue's work on the disk, which must not run on the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from worldsvc.slices import T
from worldsvc.storage.jobs import Job, JobStore


class JobFiles:
    """Changes reach the disk in the order of their calls, even if a caller is cancelled. Each may raise OSError."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "job-files")

    async def create(self, job: Job, images: Sequence[bytes]) -> None:
        await self._in_order(self._store.create, job.model_copy(), images)

    async def save(self, job: Job) -> None:
        await self._in_order(self._store.save, job.model_copy())

    async def finish(self, job: Job) -> None:
        await self._in_order(self._store.finish, job.model_copy())

    async def remove(self, job: Job) -> None:
        await self._in_order(self._store.remove, job)

    async def read_images(self, job: Job) -> list[bytes]:
        return await self._in_order(lambda: list(map(Path.read_bytes, self._store.images(job))))

    async def store_results(self, job: Job, thumbnails: Sequence[bytes]) -> None:
        await asyncio.to_thread(self._store.sync_results, job)  # They may be gigabytes, and no record should wait.
        await self._in_order(self._store.save_thumbnails, job, thumbnails)

    async def wait_until_idle(self) -> None:
        await self._in_order(lambda: None)

    async def _in_order(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments))
