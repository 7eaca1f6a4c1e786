"""Memory for a promised step that begins while another step of its model is unfinished."""

from worldsvc.worker.models.startup import ReadyModels
from worldsvc.worker.sessions.room import Room


class OvertakingRoom:
    """A worker sets aside memory for one step of each model. A second one borrows from the sessions' budget."""

    def __init__(self, ready: ReadyModels, room: Room) -> None:
        self._ready = ready
        self._room = room

    def reserve(self, model: str) -> bool:
        nbytes = self._ready.needs[model].working_bytes - self._ready.unbudgeted_bytes
        return nbytes <= 0 or self._room.reserve_if_free(f"overtaking {model}", nbytes)

    def release(self, model: str) -> None:
        self._room.release(f"overtaking {model}")
