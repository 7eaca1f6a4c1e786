"""A worker's sessions."""

from collections.abc import Mapping

import numpy as np

from worldsvc.engine.adapter import Model, Step
from worldsvc.engine.channel import Message
from worldsvc.engine.timing import Timing
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.settings import Settings
from worldsvc.slices import Slices
from worldsvc.state import SessionStateManager
from worldsvc.state.ledger import Ledger


class WorkerSessions:
    def __init__(self, models: Mapping[str, Model], settings: Settings) -> None:
        self.manager, self.ledger = SessionStateManager(), Ledger()
        self._models, self._settings = models, settings

    def run(self, request: Message, timing: Timing) -> Slices[Message]:
        key = request["owner"]
        model, step = self._models[request["model"]], Step(key, self.manager, request["mode"], timing)
        session = self.manager.get_or_create_session(key)
        outputs = {}
        with session.transaction():
            if request["op"] == "open":
                session.clear()
                yield from model.open(step, request["inputs"], request["seed"])
            else:
                outputs = dict((yield from model.step(step, request["inputs"])))
            if not np.isfinite(outputs.get("actions", 0)).all():  # A robot must never be sent these.
                raise ServiceError(Code.INTERNAL, "the model gave actions that are not finite; try another --dtype")
            if "frames" in outputs:
                timing.enter("transfer")
                outputs["frames"] = as_payload(
                    prepare_for_transport(outputs["frames"], self._settings.device_reduction)
                )
        self.ledger.record(key, session)
        return {"outputs": outputs}

    def drop(self, key: str) -> None:
        self.manager.drop_session(key)
        self.ledger.forget(key)
