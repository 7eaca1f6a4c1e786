"""Steps that leave before the earlier ones have been answered."""

from typing import Any

import numpy as np

from worldsvc.client.connection import Connection, Message, Position
from worldsvc.protocol.errors import Code, ServiceError


class StepPipeline:
    """Each step takes the next number on trust. After a failure, the session must be asked where it is."""

    def __init__(self, connection: Connection, session_id: str, position: Position) -> None:
        self._connection = connection
        self._session_id = session_id
        self._position = position
        self._next_number = 0
        self.is_in_doubt = True  # If so, a step may leave only when no other is under way.

    async def find_position(self) -> None:
        self._position.update(await self._connection.request("attach", session=self._session_id))
        self._next_number = self._position.next_step
        self.is_in_doubt = False

    async def step(self, fields: dict[str, Any]) -> Message | None:
        """None if it came out of order: behind a step that failed, or again after a later one had been carried out.

        It is never sent under another number, because then its frames could enter the history twice.
        """
        if self.is_in_doubt:
            await self.find_position()
        fields = fields | {"inputs": {name: _as_clip(value) for name, value in fields["inputs"].items()}}
        number = self._next_number
        self._next_number += 1
        try:
            chunk = await self._connection.request("step", session=self._session_id, step=number, **fields)
        except ServiceError as error:
            self.is_in_doubt = True
            if error.code == Code.OUT_OF_ORDER:
                return None
            raise
        self._position.next_step = number + 1
        self.is_in_doubt = False
        return chunk


def _as_clip(value: Any) -> Any:
    """A list of RGB frames as one array, which the server takes without any work. Its copy is made off the tick."""
    if not isinstance(value, list) or not all(isinstance(each, np.ndarray) for each in value):
        return value
    forms = {(each.shape, each.dtype) for each in value}
    return np.stack(value) if len(forms) == 1 and value[0].shape[2:] == (3,) else value
