"""The card itself: one handler behind every CUDA operator, which checks the call, runs it and counts it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from testkit.simulated_gpu import collectives, torch_api
from testkit.simulated_gpu.calls import ATTENTION, Call
from testkit.simulated_gpu.card import Card
from testkit.simulated_gpu.clock import Clock, caller
from testkit.simulated_gpu.costs import Cost, cost_of
from testkit.simulated_gpu.memory import Memory, PinnedMemory
from testkit.simulated_gpu.pieces import Pieces
from testkit.simulated_gpu.report import Counters, Report, answer_requests
from testkit.simulated_gpu.shapes import Shapes
from testkit.simulated_gpu.tensors import CPU_KEYS, register_device_guard, tensors_in
from testkit.simulated_gpu.values import Values

# Their CPU kernels only rearrange sizes and strides, and do so for any device.
_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_NO_KERNELS = ("unsafe_", "_unsafe_view", "lift", "set_", "is_", "_pin", "sym_")
# CUDA has one kernel for each of these. Without that, torch would take them apart.
_FUSED_ON_CUDA = (ATTENTION, "rms_norm")

_installed: list["Device"] = []


class Device:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.counters = Counters()
        self.memory = Memory(card)
        self.pinned = PinnedMemory()
        self.clock = Clock(self.counters)
        self.pieces = Pieces(self)
        self.kernels = Values(self.memory) if card.values else Shapes(self.memory)
        self.captured: list[Callable[[], None]] = []  # For the graph that is being recorded.
        self.observers: list[Callable[[str, Cost], None]] = []  # Each is told the line of code behind each launch.
        self._guard = register_device_guard()
        self._libraries = _route_operators_to(self._handle)

    def report(self) -> Report:
        lead = self.clock.longest_lead_seconds
        self.clock.longest_lead_seconds = 0.0
        return Report(self.counters.copy(), self.memory.allocated, self.memory.highest_peak, self.pinned.nbytes, lead)

    def launch(self, cost: Cost) -> None:
        self.counters.launches += cost.launches
        self.counters.moved_bytes += cost.moved_bytes
        self.counters.copied_bytes += cost.moved_bytes * cost.is_copy
        self.clock.launch(cost.launches * self.card.kernel_seconds)
        for observe in self.observers:
            observe(caller(), cost)

    def _handle(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        call = Call(operator, name, args, kwargs, list(tensors_in((args, kwargs))))
        call.check()
        result = self.kernels.run(call)
        if self.clock.thread.is_capturing:
            self.captured.append(self.kernels.replay_of(call, result))
        self._count(call, list(tensors_in(result)))
        if call.is_upload or call.is_download:
            self._transfer(call, result)
        elif call.reads_values:
            self.clock.drain_stream("read")
        return result

    def _count(self, call: Call, results: list[Tensor]) -> None:
        self.launch(self.pieces.fused(cost_of(call, results)))
        if call.name in (ATTENTION, "convolution"):
            kind = "attention" if call.name == ATTENTION else call.name
            layouts = " ".join(f"{list(each.shape)}/{list(each.stride())}" for each in call.tensors)
            self.counters.shapes[f"{kind} {results[0].dtype} {layouts}"] += 1

    def _transfer(self, call: Call, result: Tensor) -> None:
        """Only a copy from or to pinned memory can leave the host free."""
        self.clock.thread.transferred_bytes += result.nbytes
        if call.is_upload:
            self.counters.uploaded_bytes += result.nbytes
        else:
            self.counters.downloaded_bytes += result.nbytes
        if call.is_download and call.is_non_blocking and call.name == "_to_copy":
            self.pinned.adopt(result)
        host = call.source if call.is_upload else result
        if result.numel() and not (call.is_non_blocking and self.pinned.holds(host)):
            self.clock.drain_stream("upload" if call.is_upload else "download")


def install(card: Card) -> Device:
    """Give this process the card, for the rest of its life."""
    if _installed:
        raise RuntimeError("this process has a simulated card already")
    device = Device(card)
    torch_api.replace_functions(device)
    collectives.replace_functions(card.values)
    answer_requests(device.report)
    _installed.append(device)
    assert torch.zeros(1).to("cuda").is_cuda, "the simulated card does not work with this version of torch"
    return device


def installed() -> Device:
    (device,) = _installed
    return device


def _route_operators_to(handle: Callable[..., Any]) -> list[torch.library.Library]:
    """The routes last as long as the libraries that this returns."""
    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(handle, "CUDA")
    aten = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # About overriding kernels.
        for qualified in torch._C._dispatch_get_all_op_names():
            if _is_view(qualified):
                operator = _operator(qualified)
                aten.impl(operator, functools.partial(operator._handle.redispatch_boxed, CPU_KEYS), "CUDA")
            elif _needs_a_route(qualified):
                operator = _operator(qualified)
                aten.impl(operator, functools.partial(handle, operator), "CUDA")
        for name in _FUSED_ON_CUDA:
            for key in ("CUDA", "AutogradCUDA"):
                aten.impl(name, functools.partial(handle, _operator(f"aten::{name}")), key)
    return [fallback, aten]


def _is_view(qualified: str) -> bool:
    name = qualified.removeprefix("aten::").partition(".")[0]
    return name in _VIEWS and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")


def _needs_a_route(qualified: str) -> bool:
    """The fallback gets only the operators that have neither a CUDA kernel nor one for all devices."""
    namespace, _, name = qualified.partition("::")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    if namespace != "aten" or name in _FUSED_ON_CUDA:
        return False
    if has_kernel("CUDA"):
        return True
    if not (has_kernel("CompositeExplicitAutograd") or has_kernel("CompositeExplicitAutogradNonFunctional")):
        return False
    operator = _operator(qualified)
    return not (operator.is_view or torch.Tag.inplace_view in operator.tags or name.startswith(_NO_KERNELS))


def _operator(qualified: str) -> Any:
    name, _, overload = qualified.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")
