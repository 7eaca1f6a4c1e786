"""What a controller must know of a session's mode, read from the server's description."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from worldsvc.client.handle import SessionHandle
from worldsvc.protocol.actions import ActionKind, ActionKinds, Promises
from worldsvc.protocol.errors import Code, ServiceError


@dataclass(frozen=True)
class DrivenPolicy:
    cameras: list[str]
    chunk_rows: int

    # As in `worldsvc.protocol.policy.Policy`. The defaults are for a server that describes no policy.
    action_kind: ActionKinds | None = None
    frame_ages: Sequence[int] = ()
    frame_stride: int = 1
    step_multiple: int = 1
    reads_executed: bool = False
    promises: Promises = "ignored"


def read_policy(session: SessionHandle, action_kind: ActionKinds | None) -> DrivenPolicy:
    """A given `action_kind` comes before the model's own."""
    mode = session._described_mode
    if "actions" not in mode["outputs"]:
        raise ServiceError(Code.UNSUPPORTED, f"the mode {session.mode} of {session.model} gives no actions")
    shape = mode["outputs"]["actions"]["shape"]
    cameras = [name for name, field in mode["inputs"].items() if field["kind"] == "frames"]
    known = {field.name for field in dataclasses.fields(DrivenPolicy)}  # A newer server may describe more.
    described = {name: value for name, value in mode.get("policy", {}).items() if name in known}
    kinds = action_kind or described.get("action_kind") or _kind_for_robot_clients(session._described_model)
    described["action_kind"] = None if kinds is None else _checked_kinds(kinds, shape)
    return DrivenPolicy(cameras, chunk_rows=next(iter(shape), 1), **described)


def _checked_kinds(kinds: Any, shape: list[int]) -> Any:
    is_one = isinstance(kinds, str)
    if any(kind not in get_args(ActionKind) for kind in ([kinds] if is_one else kinds)):
        raise ValueError(f"action_kind must be 'position' or 'velocity', or one of them for each column; got {kinds!r}")
    if not is_one and [len(kinds)] != shape[-1:]:
        raise ValueError(f"action_kind has {len(kinds)} entries, and `actions` the shape {tuple(shape)}")
    return kinds if is_one else tuple(kinds)


def _kind_for_robot_clients(model: dict[str, Any]) -> str | None:
    """An adapter may state it only in an `action_space`, such as `joint_position`."""
    action_space = str((model["robot_metadata"] or {}).get("action_space"))
    kind = action_space.rpartition("_")[2]
    return kind if kind in get_args(ActionKind) else None
