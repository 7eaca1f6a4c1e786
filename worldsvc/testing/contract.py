"""What every model must do when it is served. All of it goes through a real server and the real client."""

import io
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from PIL import Image

from worldsvc.client import Chunk, Client, ServiceError, Session
from worldsvc.protocol.description import Description, Mode
from worldsvc.sdk.adapter import MemoryPlan
from worldsvc.testing.inputs import bad_values, random_inputs
from worldsvc.testing.server import ServerProcess
from worldsvc.worker.models.discovery import find_adapters

_SEED = 7
_SESSIONS_IN_BUDGET = 3


@dataclass(frozen=True)
class _Served:
    server: ServerProcess
    description: Description
    plan: MemoryPlan
    budget: int


@dataclass(frozen=True)
class _Episode:
    """A mode's inputs, and the chunks that they gave in a session that ran alone."""

    client: Client
    mode: str
    start: dict[str, Any]
    inputs: list[dict[str, Any]]
    chunks: list[Chunk]

    @property
    def half(self) -> int:
        return len(self.inputs) // 2

    def open(self, steps: int = 0) -> Session:
        session = self.client.open(self.mode, seed=_SEED, **self.start)
        self.follow(session, 0, steps)
        return session

    def follow(self, session: Session, start: int, stop: int | None = None) -> None:
        """Take the steps from `start` to `stop`, and check that each gives the chunk of the solo run."""
        for index in range(len(self.inputs))[start:stop]:
            self.check(session.step(**self.inputs[index]), index)

    def check(self, chunk: Chunk, index: int) -> None:
        assert chunk.index == index
        for name in ("frames", "actions"):
            where = f"{name} of chunk {index} in the mode {self.mode}"
            np.testing.assert_array_equal(getattr(chunk, name), getattr(self.chunks[index], name), where)


class AdapterContract:
    """Subclass it as `Test...`, with a class-scoped fixture `model` that gives a folder of tiny weights."""

    options: ClassVar[Mapping[str, str]] = {}  # As for `--option`.
    steps: ClassVar[int] = 6  # Enough to fill every cache, and then to evict from it.
    device: ClassVar[str] = "cpu"  # Or `cuda:0`. It runs in float32 on either.

    def start_inputs(self, mode: Mode) -> dict[str, Any]:
        """The inputs that a session is opened with."""
        required = {name: field for name, field in mode.start.items() if field.required}
        return random_inputs(required, _SEED)

    def step_inputs(self, mode: Mode, index: int) -> dict[str, Any]:
        """The inputs of step `index`. The prompt changes for the last two steps."""
        inputs = random_inputs(mode.inputs, index)
        if "prompt" in mode.inputs:
            inputs["prompt"] = "the red one" if index < self.steps - 2 else "and now the blue one"
        return inputs

    @pytest.fixture(scope="class")
    @classmethod
    def _served(cls, model: str | Path) -> Iterator[_Served]:
        (adapter,) = find_adapters([str(model)], cls.options)
        plan = adapter.plan(torch.float32)
        budget = _SESSIONS_IN_BUDGET * plan.session
        arguments = [model, "--device", cls.device, "--dtype", "float32", "--memory-budget", f"{cls.device}={budget}"]
        arguments += [f"--option={name}={value}" for name, value in cls.options.items()]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WORLDSVC_")}
        with ServerProcess(arguments, {"OMP_NUM_THREADS": "1"} | inherited) as server:
            yield _Served(server, adapter.describe(), plan, budget)

    @pytest.fixture(scope="class")
    @classmethod
    def _episodes(cls, _served: _Served) -> Iterator[list[_Episode]]:
        if not _served.description.modes:
            pytest.skip("the model has no sessions")
        suite = cls()
        episodes = []
        with Client(_served.server.url) as client:
            for name, mode in _served.description.modes.items():
                start = suite.start_inputs(mode)
                inputs = [suite.step_inputs(mode, index) for index in range(cls.steps)]
                with client.open(name, seed=_SEED, **start) as session:
                    chunks = [session.step(**each) for each in inputs]
                episodes.append(_Episode(client, name, start, inputs, chunks))
            yield episodes

    @pytest.fixture(autouse=True)
    def _no_sessions_left(self, _served: _Served) -> Iterator[None]:
        yield
        _served.server.close_sessions()

    def test_chunks_are_as_described(self, _served: _Served, _episodes: list[_Episode]) -> None:
        for episode in _episodes:
            outputs = _served.description.modes[episode.mode].outputs
            for chunk, name in itertools.product(episode.chunks, ("frames", "actions")):
                if (value := getattr(chunk, name)) is None:
                    assert name not in outputs or not outputs[name].required
                else:
                    described = outputs[name].shape
                    if name == "frames":  # Their number may vary.
                        assert value.shape[1:] == described
                    elif chunk.index == 0:  # The first latent frame may take the place of some actions.
                        assert value.shape[1:] == described[1:] and value.shape <= described
                    else:
                        assert value.shape == described

    def test_the_plan_bounds_what_a_session_holds(self, _served: _Served, _episodes: list[_Episode]) -> None:
        plan = _served.plan
        peak = 0
        for episode in _episodes:
            with episode.open() as session:
                for index in range(self.steps):
                    episode.follow(session, index, index + 1)
                    held = _served.server.session(session.id)
                    for name, nbytes in held["items"].items():
                        assert nbytes <= plan.items.get(name, 0), f"{name} is larger than planned"
                    peak = max(peak, sum(held["nbytes"].values()))
            assert _served.server.stats()["total_nbytes"] == 0
        assert plan.session / 2 <= peak <= plan.session
        assert _served.server.stats()["devices"][self.device]["weights"] == sum(plan.weights.values())

    def test_more_sessions_than_fit_equal_solo_runs(self, _served: _Served, _episodes: list[_Episode]) -> None:
        for episode in _episodes:
            sessions = [episode.open(1)]
            while all(each["tier"] == "device" for each in _served.server.stats()["sessions"]):
                assert len(sessions) < 16 * _SESSIONS_IN_BUDGET, "no session was moved out"
                sessions.append(episode.open(1))
            for index, session in itertools.product(range(1, self.steps), sessions):
                episode.follow(session, index, index + 1)
                assert _served.server.stats()["devices"][self.device]["session_state"] <= _served.budget
            _served.server.close_sessions()

    def test_a_fork_is_free_and_untouched_by_its_parent(self, _served: _Served, _episodes: list[_Episode]) -> None:
        for episode in _episodes:
            with episode.open(episode.half) as parent:
                before = _served.server.stats()["total_nbytes"]
                with parent.fork() as twin:
                    assert _served.server.stats()["total_nbytes"] == before
                    parent.step(**episode.inputs[-1])
                    parent.step(**episode.inputs[0])
                    episode.follow(twin, episode.half)

    def test_rewinding_and_resetting_go_back(self, _episodes: list[_Episode]) -> None:
        for episode in _episodes:
            with episode.open(episode.half) as session:
                mark = session.mark()
                session.step(**episode.inputs[-1])
                session.rewind(mark)
                episode.follow(session, episode.half)
                session.reset()
                episode.follow(session, 0, episode.half)

    def test_a_session_outlives_its_worker(self, _served: _Served, _episodes: list[_Episode]) -> None:
        sessions = [episode.open(self.steps - 1) for episode in _episodes]
        _served.server.kill_worker()
        for episode, session in zip(_episodes, sessions, strict=True):
            episode.follow(session, self.steps - 1)

    def test_an_exported_session_goes_on(self, _episodes: list[_Episode], tmp_path: Path) -> None:
        for episode in _episodes:
            with episode.open(episode.half) as session:
                session.export(tmp_path / episode.mode)
            with episode.client.import_session(tmp_path / episode.mode) as session:
                episode.follow(session, episode.half)

    def test_a_stream_equals_steps(self, _served: _Served, _episodes: list[_Episode]) -> None:
        for episode in _episodes:
            fields = _served.description.modes[episode.mode].inputs
            with episode.open() as session, session.stream(fps=20) as stream:
                pushed = stream.push(**episode.inputs[0])
                chunks = [next(stream)]
                while chunks[-1].input != pushed:  # If no input is required, the stream did not wait for the push.
                    chunks.append(next(stream))
            assert [chunk.index for chunk in chunks] == list(range(len(chunks)))
            assert len(chunks) == 1 or not any(field.required for field in fields.values())
            with episode.open() as session:
                for chunk in chunks:
                    inputs = episode.inputs[0] if chunk.input == pushed else {}
                    stepped = session.step(**inputs)
                    np.testing.assert_equal((chunk.frames, chunk.actions), (stepped.frames, stepped.actions))

    def test_bad_input_is_refused_by_name(self, _served: _Served, _episodes: list[_Episode]) -> None:
        for episode in _episodes:
            fields = _served.description.modes[episode.mode].inputs
            bad: list[tuple[str, Any]] = [
                (name, value) for name, field in fields.items() if name != "prompt" for value in bad_values(field)
            ]
            bad.append(("no_such_input", 1))
            with episode.open(1) as session:
                for name, value in bad:
                    with pytest.raises(ServiceError, match=name):
                        session.step(**episode.inputs[1] | {name: value})
                episode.follow(session, 1, 3)

    def test_a_seed_decides_a_one_shot_video(self, _served: _Served) -> None:
        if (offer := _served.description.video) is None:
            pytest.skip("the model makes no one-shot video")
        size = offer.size if offer.size_multiple is None else (3 * offer.size_multiple, 2 * offer.size_multiple)
        frames = 1 + 4 * offer.frame_step
        picture = io.BytesIO()
        Image.radial_gradient("L").save(picture, "PNG")
        fields = {"prompt": "the red one", "size": "{}x{}".format(*size), "num_frames": frames, "seed": _SEED}
        fields["output_format"] = "npy"
        if "num_inference_steps" in offer.sampling:
            fields["num_inference_steps"] = 2
        files = {"input_reference": picture.getvalue()} if offer.image == "required" else None
        first = _served.server.http.post("/v1/videos/sync", data=fields, files=files)
        second = _served.server.http.post("/v1/videos/sync", data=fields, files=files)
        assert first.status_code == 200, first.text
        assert np.load(io.BytesIO(first.content)).shape == (frames, size[1], size[0], 3)
        assert first.content == second.content
        assert _served.server.stats()["total_nbytes"] == 0
