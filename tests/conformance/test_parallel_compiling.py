"""The real compiler and torchao's FP8 on every rank of a group of CPU processes, against DreamZero's vectors."""

import contextlib
import functools
import importlib.util
import multiprocessing
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from testkit.dreamzero import ARRAYS, CHECKPOINT, assert_matches, observation
from worldsvc.diffusion import acceleration
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import tensors_of
from worldsvc.sdk.adapter import Step
from worldsvc.server.validation import validate
from worldsvc.settings import Settings
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager, device_bytes
from worldsvc.worker.models import accelerating
from worldsvc.worker.models import loading as loaded
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.parallel.networks import join_group

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
CALLS = 3
BFLOAT16_ERROR = 0.02  # The most by which an action may differ.
FP8_ERROR = 0.1
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "torch._dynamo", "transformers.models.umt5.modeling_umt5"])


@dataclass(frozen=True)
class Machine:
    """What one rank has."""

    backend: str | None = "eager"  # None: no compiler.
    has_fp8: bool = True


@dataclass(frozen=True)
class Outcome:
    actions: list
    fingerprint: str
    graphs: list  # By rank, how many it compiled.
    runs: list  # By rank, how often compiled code ran after the warm-up.
    weight_bytes: list  # By rank, of the transformer.


def equip(machine, rank, counts):
    """Make this process choose as it would on a GPU. The VAE, which only the leader runs, stays uncompiled."""
    compile_pieces = acceleration.compile_pieces

    def backend(graph, inputs):
        if machine.backend is None:
            raise RuntimeError("no compiler")
        counts["graphs"][rank] += 1
        compiled = torch._dynamo.lookup_backend(machine.backend)(graph, inputs)

        def run(*arguments):
            counts["runs"][rank] += 1
            return compiled(*arguments)

        return run

    accelerating.fuses_on = lambda device: True
    acceleration.compile_pieces = lambda networks: compile_pieces(networks.transformer, backend)
    acceleration.fp8._obstacle_to_fp8 = lambda device, dtype: None if machine.has_fp8 else "it has no FP8"


def take_part(rank, machine, settings, rendezvous, counts, results):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    equip(machine, rank, counts)
    if settings.fp8 and importlib.util.find_spec("torchao"):
        from torchao.quantization import quant_api

        quant_api._check_hardware_support = lambda granularity: None  # Its kernels run on a CPU too.
    split = join_group(settings, rank, CPU, rendezvous)
    dtype = torch.bfloat16 if settings.fp8 else torch.float32
    (model,) = loaded.load_models(
        find_adapters([str(CHECKPOINT)], {}), CPU, dtype, Workspace(), settings, None, split.add
    )
    counts["weight_bytes"][rank] = device_bytes(list(tensors_of(model.model.networks.transformer)))["cpu"]
    acceleration.when_frozen(functools.partial(counts["runs"].__setitem__, rank, 0))
    if rank:
        split.follow()
    episode(model, calls=1)  # The next call commits two frames, which is a new shape.
    acceleration.freeze()
    split.end_warm_up()
    actions = episode(model, CALLS)
    results.send((actions, model.fingerprint))


def episode(model, calls):
    step = Step("a", SessionStateManager(), "policy")
    fields = model.description.modes["policy"].inputs
    finish(model.model.open(step, {}, None))
    return [finish(model.model.step(step, validate(observation(index), fields)))["actions"] for index in range(calls)]


def run_group(folder, modes, machines=None, **flags):
    settings = Settings(parallel=dict.fromkeys(modes.split("+"), 2), **flags)
    machines = machines or [Machine()] * settings.degree
    counts = {name: PROCESSES.Array("q", settings.degree, lock=False) for name in ("graphs", "runs", "weight_bytes")}
    results, leaders_end = PROCESSES.Pipe(duplex=False)
    with contextlib.ExitStack() as stack:
        sentinels = []
        for rank, machine in enumerate(machines):
            arguments = rank, machine, settings, str(folder / "rendezvous"), counts, leaders_end
            process = PROCESSES.Process(target=take_part, args=arguments)
            process.start()
            stack.callback(process.kill)
            sentinels.append(process.sentinel)
        multiprocessing.connection.wait([results, *sentinels], timeout=500)
        assert results.poll(), "a rank failed"
        return Outcome(*results.recv(), **{name: list(each) for name, each in counts.items()})


def assert_exact(outcome):
    for index, actions in enumerate(outcome.actions):
        assert_matches(actions, index)


def assert_compiled(outcome):
    """The warm-up meets two numbers of tokens. A block has three pieces, and the leader also has the head."""
    assert outcome.graphs == [7] + [6] * (len(outcome.graphs) - 1)
    assert all(outcome.runs)


def error(outcome):
    return max(np.abs(actions - ARRAYS[f"{index:02}/actions"]).max() for index, actions in enumerate(outcome.actions))


@pytest.mark.parametrize("modes", [pytest.param("ring", marks=pytest.mark.long), "guidance+ulysses"])
def test_every_rank_compiles_once_for_all_layers_and_stops_with_the_leader(modes, tmp_path):
    outcome = run_group(tmp_path, modes, compile=True)
    assert_exact(outcome)
    assert_compiled(outcome)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_inductor_compiles_the_sums_of_tensor_parallelism(tmp_path):
    outcome = run_group(tmp_path, "tensor", [Machine("inductor")] * 2, compile=True)
    assert_exact(outcome)
    assert_compiled(outcome)


def test_if_one_rank_cannot_compile_none_does(tmp_path):
    outcome = run_group(tmp_path, "tensor", [Machine(), Machine(backend=None)], compile=True)
    assert_exact(outcome)
    assert outcome.graphs == [7, 0]
    assert outcome.runs == [0, 0]


@pytest.mark.parametrize("modes", ["tensor", pytest.param("fsdp", marks=pytest.mark.long)])
def test_split_weights_are_quantised_and_compiled(modes, tmp_path):
    pytest.importorskip("torchao")
    outcome = run_group(tmp_path, modes, compile=True, fp8=True)
    assert_compiled(outcome)
    assert outcome.fingerprint.endswith("/fp8")
    assert BFLOAT16_ERROR < error(outcome) < FP8_ERROR


def test_if_one_rank_has_no_fp8_none_uses_it(tmp_path):
    outcome = run_group(tmp_path, "ulysses", [Machine(), Machine(has_fp8=False)], fp8=True)
    assert not outcome.fingerprint.endswith("/fp8")
    assert outcome.weight_bytes[0] == outcome.weight_bytes[1]
    assert error(outcome) < BFLOAT16_ERROR
