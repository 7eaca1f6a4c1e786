"""Session state as a tree of containers with tensors at its leaves: copying it, and taking it apart for storage."""

import copy
import dataclasses
import operator
from collections import Counter, OrderedDict, defaultdict
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from worldsvc.state.buffers import LatentBuffer

_Array: TypeAlias = Tensor | np.ndarray[Any, Any]

_DATACLASSES: dict[str, type] = {}
_SEQUENCES = {"tuple": tuple, "list": list, "set": set}
_DICTS: dict[str, type[dict[Any, Any]]] = {"OrderedDict": OrderedDict, "Counter": Counter}
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}
_LEAVES = (Tensor, np.ndarray, int, float, str, bytes, type(None))
_STORABLE_INTEGERS = range(-(1 << 63), 1 << 64)  # msgpack's.
_MAX_DEPTH = 32
_SHARED_FROM_BYTES = 1 << 20


class UnstorableError(TypeError):
    """Session state holds something that a snapshot cannot."""


def allow_dataclass(kind: type) -> None:
    """Let state hold this class. Its name and its fields become part of the stored format."""
    _DATACLASSES[kind.__name__] = kind


def copy_containers(value: Any) -> Any:
    """A copy that shares only what cannot change: tensors, arrays, plain values, and tuples of those."""
    if isinstance(value, _LEAVES):
        return value
    if isinstance(value, dict):
        copied = copy.copy(value)  # It keeps a subclass, such as `defaultdict`.
        for key, member in value.items():
            copied[key] = copy_containers(member)
        return copied
    if isinstance(value, list):
        return [copy_containers(member) for member in value]
    if isinstance(value, set):
        return value.copy()
    if isinstance(value, LatentBuffer):
        return LatentBuffer.holding(map(copy_containers, value.view()), value.maxlen)
    if isinstance(value, tuple):
        members = tuple(map(copy_containers, value))
        return value if all(map(operator.is_, members, value)) else members
    if type(value) in _DATACLASSES.values():
        return _copy_dataclass(value)
    return value


def _copy_dataclass(value: Any) -> Any:
    fields = _fields_of(value)
    copied = copy_containers(fields)
    is_immutable = value.__dataclass_params__.frozen and all(map(operator.is_, copied.values(), fields.values()))
    return value if is_immutable else type(value)(**copied)


def check_storable(value: object) -> None:
    """Raises `UnstorableError` if `flatten` would. It copies no array."""
    _Flattener().visit(value)


def flatten(value: object) -> tuple[Any, list[Tensor]]:
    """A tree that msgpack can hold, and the distinct tensors that it refers to by their index. No pickle."""
    flattener = _Flattener()
    tree = flattener.visit(value)
    tensors = [each if isinstance(each, Tensor) else _as_tensor(each) for each in flattener.arrays]
    return tree, tensors


def _as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """A large array is shared if torch allows that, because a copy would hold up every session."""
    can_share = array.flags.c_contiguous and array.flags.writeable and array.flags.aligned
    return torch.from_numpy(array if can_share and array.nbytes >= _SHARED_FROM_BYTES else array.copy())


class _Flattener:
    """A class, because a closure that calls itself is a reference cycle, which would keep the tensors alive."""

    def __init__(self) -> None:
        self.arrays: list[_Array] = []
        self._indices: dict[int, int] = {}  # By the id of each array.

    def visit(self, item: Any, depth: int = 0) -> Any:
        if isinstance(item, _LEAVES):
            return self._visit_leaf(item)
        if depth >= _MAX_DEPTH:
            raise UnstorableError(f"session state cannot hold containers that are nested over {_MAX_DEPTH} deep")
        depth += 1
        if isinstance(item, torch.Size):
            item = tuple(item)
        if type(item) in _SEQUENCES.values():
            return [type(item).__name__, [self.visit(member, depth) for member in item]]
        if isinstance(item, dict):
            pairs = [[self.visit(key, depth), self.visit(member, depth)] for key, member in item.items()]
            return ["dict", pairs, *_describe_dict(item)]
        if isinstance(item, LatentBuffer):
            return ["ring", [self.visit(member, depth) for member in item.view()], item.maxlen]
        if type(item) in _DATACLASSES.values():
            fields = {name: self.visit(member, depth) for name, member in _fields_of(item).items()}
            return ["dataclass", fields, type(item).__name__]
        raise UnstorableError(f"session state cannot hold a {type(item).__name__}")

    def _visit_leaf(self, leaf: Any) -> Any:
        _check_leaf(leaf)
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        if id(leaf) not in self._indices:
            self._indices[id(leaf)] = len(self.arrays)
            self.arrays.append(leaf)
        return ["tensor" if isinstance(leaf, Tensor) else "array", self._indices[id(leaf)]]


def _describe_dict(item: dict[Any, Any]) -> list[str]:
    """The arguments for `_empty_dict`."""
    if isinstance(item, defaultdict) and item.default_factory is not None:
        if item.default_factory not in _DEFAULT_FACTORIES.values():
            raise UnstorableError(f"session state can hold a defaultdict only of {', '.join(_DEFAULT_FACTORIES)}")
        return ["defaultdict", item.default_factory.__name__]
    return [type(item).__name__] if type(item) in _DICTS.values() else []


def _empty_dict(class_name: str = "dict", factory_name: str = "") -> dict[Any, Any]:
    if class_name == "defaultdict":
        return defaultdict(_DEFAULT_FACTORIES[factory_name])
    return {} if class_name == "dict" else _DICTS[class_name]()


def _check_leaf(leaf: object) -> None:
    if isinstance(leaf, Tensor):
        if leaf.device.type == "meta":
            raise UnstorableError("session state cannot hold a meta tensor, which has no values")
        if leaf.layout != torch.strided or leaf.is_quantized or leaf.is_nested:
            raise UnstorableError("session state cannot hold a sparse, quantised or nested tensor")
    elif isinstance(leaf, np.ma.MaskedArray):
        raise UnstorableError("session state cannot hold a masked array")
    elif isinstance(leaf, np.ndarray):
        try:
            torch.from_numpy(np.empty(0, leaf.dtype))  # Arrays are stored as tensors.
        except (TypeError, ValueError) as error:
            raise UnstorableError(f"session state cannot hold an array of {leaf.dtype}") from error
    elif isinstance(leaf, int) and int(leaf) not in _STORABLE_INTEGERS:
        raise UnstorableError("session state cannot hold an integer of more than 64 bits")
    elif isinstance(leaf, str) and leaf.encode(errors="ignore").decode() != leaf:
        raise UnstorableError("session state cannot hold text that is not valid Unicode")


def unflatten(tree: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree[:2]
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return tensors[content].cpu().numpy()
    if kind == "dict":
        mapping = _empty_dict(*tree[2:])
        for key, member in content:
            mapping[unflatten(key, tensors)] = unflatten(member, tensors)
        return mapping
    if kind == "dataclass":
        return _DATACLASSES[tree[2]](**{name: unflatten(member, tensors) for name, member in content.items()})
    members = [unflatten(member, tensors) for member in content]
    return LatentBuffer.holding(members, maxlen=tree[2]) if kind == "ring" else _SEQUENCES[kind](members)


def _fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
