"""Jobs on disk: a folder for each, with its record, its given images and its results."""

import contextlib
import itertools
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from worldsvc.protocol.errors import one_line
from worldsvc.protocol.jobs import JobRequest
from worldsvc.storage.state_folder import delete
from worldsvc.storage.syncing import sync_folder, write_durably

log = logging.getLogger(__name__)


class Job(BaseModel):
    version: Literal[1] = 1
    id: str
    owner: str = ""
    request: JobRequest
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    created_at: float
    completed_at: float | None = None
    expires_at: float | None = None
    starts: int = 0
    transient: bool = False  # Its client waits on the request, so it does not outlive the server.
    request_id: str | None = None  # The client's.
    error: dict[str, str] | None = None
    performance: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "failed")


class JobStore:
    """What a method has written survives a power cut once it returns."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)

    def load(self) -> list[Job]:
        """Oldest first. A record that cannot be read is reported and left where it is."""
        jobs = []
        for folder in filter(Path.is_dir, self._folder.iterdir()):
            try:
                job = Job.model_validate_json((folder / "job.json").read_bytes())
                if job.transient:
                    shutil.rmtree(folder, ignore_errors=True)
                else:
                    jobs.append(job.model_copy(update={"id": folder.name}))
            except FileNotFoundError:  # Its creation or its deletion was cut short.
                shutil.rmtree(folder, ignore_errors=True)
            except (OSError, ValidationError) as error:
                log.error("job %r cannot be read: %s", folder.name, one_line(error))
        return sorted(jobs, key=lambda job: job.created_at)

    def create(self, job: Job, images: Sequence[bytes]) -> None:
        try:
            (self._folder / job.id).mkdir(mode=0o700)
            for number, image in enumerate(images):
                write_durably(self._folder / job.id / f"image{number or ''}", image)
            self.save(job)
            sync_folder(self._folder)
        except OSError:
            self.remove(job)
            raise

    def save(self, job: Job) -> None:
        write_durably(self._folder / job.id / "job.json", job.model_dump_json().encode())

    def sync_results(self, job: Job) -> None:
        """Call it before the job's record says that they are whole."""
        for result in filter(Path.exists, self.results(job)):  # A model may have made fewer than it was asked for.
            with result.open("rb") as file:
                os.fsync(file.fileno())
        sync_folder(self._folder / job.id)

    def save_thumbnails(self, job: Job, thumbnails: Sequence[bytes]) -> None:
        for index, thumbnail in enumerate(thumbnails):
            write_durably(self.thumbnail(job, index), thumbnail)

    def finish(self, job: Job) -> None:
        """Save a finished job, and delete the files that it no longer needs."""
        if job.status == "failed":
            _delete_all(self.results(job))  # First, because they may have filled the disk.
        self.save(job)
        _delete_all(self.images(job))  # Last, because the job would run again until its record was saved.

    def remove(self, job: Job) -> None:
        folder = self._folder / job.id
        delete(folder / "job.json")
        with contextlib.suppress(OSError):
            sync_folder(folder)  # Else a power cut could bring the job back without its files.
        shutil.rmtree(folder, ignore_errors=True)

    def images(self, job: Job) -> list[Path]:
        """The images that it was given, in their order."""
        files = (self._folder / job.id / f"image{number or ''}" for number in itertools.count())
        return list(itertools.takewhile(Path.exists, files))

    def results(self, job: Job) -> list[Path]:
        return [self._folder / job.id / f"{index}.{job.request.output_format}" for index in range(job.request.files)]

    def thumbnail(self, job: Job, index: int) -> Path:
        return self._folder / job.id / f"{index}.jpg"


def _delete_all(files: Sequence[Path]) -> None:
    for file in files:
        delete(file)
