"""What stands in for NCCL: gloo, on the host's bytes of tensors with values. Each rank names its own card `cuda:0`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import device_mesh

from testkit.simulated_gpu.tensors import on_host, replace, tensors_in

_GATHERS = ("all_gather", "all_gather_single", "all_gather_into_tensor")
_OPERATIONS = {"send", "recv", "P2POp", "all_reduce", "all_to_all_single", *_GATHERS}


def replace_functions(has_values: bool) -> None:
    """A group that was not made for gloo refuses the tensors that NCCL would.

    Cards without values have nothing to exchange. They cannot run `ring`, which needs its `P2POp`s.
    """
    for_hosts: list[object] = []
    init_process_group = distributed.init_process_group
    new_group = distributed.new_group
    init_device_mesh = device_mesh.init_device_mesh

    def start(backend: str, *args: Any) -> None:
        init_process_group("cpu:gloo", *args)
        if backend == "nccl":
            present = _OPERATIONS & vars(distributed).keys()
            vars(distributed).update({name: checked(getattr(distributed, name)) for name in present})

    def noted_group(*args: Any, **kwargs: Any) -> Any:
        group = new_group(*args, **kwargs)
        if kwargs.get("backend") == "gloo":
            for_hosts.append(group)
        return group

    def checked(operation: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(operation, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            is_for_hosts = any(each is group for each in (*args, *kwargs.values()) for group in for_hosts)
            for tensor in tensors_in(args):
                if tensor.is_cpu != is_for_hosts:
                    raise RuntimeError(f"{operation.__name__}: its group has no backend for {tensor.device}")
                if not tensor.is_contiguous():
                    raise ValueError(f"{operation.__name__}: tensors must be contiguous")
            if not (has_values or is_for_hosts):
                return None
            return operation(*replace(Tensor, on_host, args), **kwargs)

        return run

    vars(distributed).update(init_process_group=start, new_group=noted_group)
    vars(torch.distributed.distributed_c10d).update(new_group=noted_group)  # For `new_subgroups`.
    vars(device_mesh).update(init_device_mesh=lambda device_type, shape: init_device_mesh("cpu", shape))
