"""One family on one card. A process can have only one card, so each measurement needs a process of its own."""

import contextlib
import io
import json
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from benchmarks.real_size.cases import Case
from benchmarks.real_size.counting import Counts, count
from benchmarks.real_size.driving import DEVICE, Driver
from testkit.simulated_gpu import Card
from testkit.simulated_gpu.device import install
from worldsvc.cli.plan import print_plan
from worldsvc.protocol.errors import ServiceError, StartupError
from worldsvc.settings import Settings

_MOST_COPIED_BYTES = 32 << 20
_PROMPT = "a cat walks through the garden"
_LONGEST_PROMPT = "a " * 600  # More tokens than a text encoder takes.


@dataclass
class Result:
    case: Case
    planned: int = 0  # Sessions, by `worldsvc plan`.
    admitted: int = 0
    refusal: str | None = None
    budget_bytes: int = 0
    weight_bytes: int = 0  # Of those that stay on the card.
    peak_bytes: int = 0
    pinned_bytes: int = 0
    most_copied_bytes: int = 0  # By the thread that drives the card, in one slice.
    alone: Counts | None = None  # A steady step of the only session.
    crowded: Counts | None = None  # The same on a full card.
    new_shapes: list[str] = field(default_factory=list)  # Met after the warm-up.
    faults: list[str] = field(default_factory=list)


def measure(case: Case) -> Result:
    device = install(Card(case.gib, values=False))
    settings = _settings(case)
    result = Result(case, planned=_planned_sessions(settings))
    with tempfile.TemporaryDirectory() as folder:
        try:
            driver = Driver(settings, Path(folder))
        except (StartupError, torch.OutOfMemoryError) as error:
            result.refusal = str(error)
        else:
            warm = set(device.counters.shapes)
            _exercise(driver, result)
            result.new_shapes = sorted(device.counters.shapes.keys() - warm)
    result.peak_bytes = device.memory.highest_peak
    result.pinned_bytes = device.pinned.nbytes
    if result.planned != result.admitted:
        result.faults.append(f"worldsvc plan says {result.planned} sessions, and the worker admits {result.admitted}")
    return result


def _settings(case: Case) -> Settings:
    """The host and the disk get too little for a session, so that none is written unasked."""
    options = dict(each.split("=", 1) for each in ("blank_weights=true", *case.options))
    chosen = dict(each.split("=", 1) for each in case.settings)
    fixed = {"models": [f"random-{case.family}"], "device": "cuda", "option": options, "persist": False}
    return Settings.model_validate(fixed | {"memory_budget": {"cpu": 1 << 30, "disk": 1 << 20}} | chosen)


def _planned_sessions(settings: Settings) -> int:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        print_plan(settings, None, None, True)
    return int(next(iter(json.loads(printed.getvalue()).values()))["sessions"])


def _exercise(driver: Driver, result: Result) -> None:
    held = driver.worker.stats().devices[str(DEVICE)]
    result.budget_bytes = held["budget"]
    result.weight_bytes = held["weights"]
    try:
        if result.case.steps:
            _fill_the_card(driver, result)
        else:
            short, long = (count(partial(driver.generate, _PROMPT, steps)) for steps in (3, 4))
            result.alone = long - short
    except ServiceError as error:
        result.faults.append(str(error))
    if moves := driver.worker.stats().moves:
        result.faults.append(f"sessions had to leave the card: {moves}")
    if result.case.moves_a_session:
        for to_host in (True, False):
            driver.move_out_and_back(0, to_host)
        result.most_copied_bytes = driver.most_copied_bytes
        if result.most_copied_bytes > _MOST_COPIED_BYTES:
            result.faults.append(f"one slice copied {result.most_copied_bytes} bytes")


def _fill_the_card(driver: Driver, result: Result) -> None:
    """Step each session to a full window. Then all ask at once, and change to the longest prompt as they do."""
    result.admitted = driver.admitted(_LONGEST_PROMPT)
    for session in range(result.admitted):
        step = partial(driver.step, range(session, session + 1), _PROMPT)
        driver.open(session, _PROMPT)
        for _ in range(result.case.steps - 1):
            step(only_fills=True)
        result.crowded = count(step)
        result.alone = result.alone or result.crowded
    driver.step(range(result.admitted), _LONGEST_PROMPT)
