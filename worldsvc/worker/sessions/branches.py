"""Copies of a session's state that no worker keeps: neither the journal nor the ledger knows of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.media.payload import as_uint8
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.sdk.adapter import Model, Step, Values
from worldsvc.slices import Slices
from worldsvc.state import SessionStateManager, trees
from worldsvc.state.session import MARKS
from worldsvc.worker.sessions.checks import check_finite

_ID = "branch"


class Branch:
    """It shares the tensors of `items` until it steps."""

    def __init__(self, model: Model, mode: str, items: dict[str, Any]) -> None:
        self._model = model
        self._mode = mode
        self._manager = SessionStateManager()
        state = self._manager.get_or_create_session(_ID)
        state.replace({name: item for name, item in items.items() if name != MARKS})

    def items(self) -> dict[str, Any]:
        return self._manager.get_or_create_session(_ID).items()

    def reseed(self, seed: int) -> "Branch":
        self._model.reseed(Step(_ID, self._manager, self._mode), seed)
        return self

    def rehearse(self, inputs: Values) -> Slices[None]:
        """A step that only shows whether the model can take it."""
        yield from self._model.step(Step(_ID, self._manager, self._mode), inputs)

    def step(self, inputs: Values, outputs: list[str] | None) -> Slices[dict[str, NDArray[Any]]]:
        """Returns those outputs, as arrays on the host."""
        step = Step(_ID, self._manager, self._mode, outputs=outputs)
        self._model.drop_unused_state(step)
        given = yield from self._model.step(step, inputs)
        chosen = {name: each for name, each in given.items() if step.wants(name)}
        check_finite(chosen, trees.flatten(step.sampled)[1])
        if "frames" in chosen:
            chosen["frames"] = as_uint8(as_payload(prepare_for_transport(chosen["frames"])))
        return {name: np.asarray(each) for name, each in chosen.items()}
