"""Memory for work that begins while a step of the same model is unfinished."""

from worldsvc.worker.models.startup import ReadyModels
from worldsvc.worker.sessions.room import Room


class RoomForSecondWork:
    """A worker sets aside memory for one step of each model. More borrows as much again from the sessions' budget."""

    def __init__(self, purpose: str, ready: ReadyModels, room: Room) -> None:
        self._purpose = purpose
        self._ready = ready
        self._room = room

    def reserve(self, model: str) -> bool:
        nbytes = self._ready.needs[model].working_bytes - self._ready.unbudgeted_bytes
        return nbytes <= 0 or self._room.reserve_if_free(f"{self._purpose} {model}", nbytes)

    def release(self, model: str) -> None:
        self._room.release(f"{self._purpose} {model}")
