"""Catching an adapter's faults before they reach a client, or spoil a session."""

import logging
from typing import Any

import numpy as np
import torch

from worldsvc.ipc.channel import check_sendable
from worldsvc.protocol.errors import Code, ServiceError, brief, one_line
from worldsvc.state import SessionState, trees
from worldsvc.state.session import MARKS

log = logging.getLogger(__name__)


def check_finite(outputs: dict[str, Any], sampled: list[torch.Tensor]) -> None:
    """No robot may be sent such actions, and such latents would spoil the session's caches for good."""
    for name in ("actions", "latents"):
        if name in outputs and not np.isfinite(outputs[name]).all():
            raise _adapter_fault(f"the model gave {name} that are not finite (try another --dtype)")
    if not all(tensor.float().isfinite().all() for tensor in sampled if tensor.is_floating_point()):
        raise _adapter_fault("the model gave latents that are not finite (try another --dtype)")


def check_outputs(outputs: dict[str, Any]) -> None:
    """Call this before a step is committed. Afterwards the session would be a step ahead of its client."""
    for name, value in outputs.items():
        try:
            check_sendable({name: value})
        except Exception as error:  # The value's own conversion to an array may raise anything.
            raise _adapter_fault(f"the model's output {brief(name)} cannot be sent: {one_line(error)}") from error


def check_state(state: SessionState) -> None:
    """Call this before a change is committed. Else the fault would show when another session needs the room."""
    for name, item in state.items().items():
        if name == MARKS:  # Each was checked while it was the present.
            continue
        try:
            trees.check_storable((name, item))
        except trees.UnstorableError as error:
            raise _adapter_fault(f"the model's item {brief(name)} cannot be stored: {error}") from error


def _adapter_fault(problem: str) -> ServiceError:
    """It is logged too, because the operator can mend it and the client cannot."""
    log.error("%s", problem)
    return ServiceError(Code.INTERNAL, f"{problem}; the session is as it was")
