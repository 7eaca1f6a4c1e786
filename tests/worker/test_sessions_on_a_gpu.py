"""Sessions through a real server on a GPU, or on the simulated card."""

import subprocess
import sys

import numpy as np
import pytest

from testkit.dreamzero import CHECKPOINT, observation
from testkit.releases import write_lingbot_world, write_matrix_game, write_self_forcing
from testkit.taehv import write_taehv
from tests.support.servers import ROOT, Server
from worldsvc.client import Client
from worldsvc.protocol.description import Description
from worldsvc.testing.inputs import random_inputs

pytestmark = pytest.mark.gpu

FAMILIES = {
    "tabletop": lambda folder: ["tabletop"],
    "dreamzero": lambda folder: [CHECKPOINT],
    "self_forcing": lambda folder: [write_self_forcing(folder), "--option", "size=48x32", "--option", "window=6"],
    "matrix_game": lambda folder: [write_matrix_game(folder), "--option", "size=48x32"],
    "lingbot_world": lambda folder: [write_lingbot_world(folder), "--option", "size=48x32"],
    "causal_forcing_with_taehv": lambda folder: [
        write_self_forcing(folder, "causal_forcing_2step"),
        *(f"--option={each}" for each in ("size=48x32", "window=4", "decoder=taehv", f"taehv={write_taehv(folder)}")),
    ],
}
PROMPTS = ["red", "red", "red", "red", "the blue one", "the blue one"]


class Player:
    """It gives each session the same inputs, whatever else happens."""

    def __init__(self, client):
        self._client = client
        self._model = Description.model_validate(client.models[0])
        self._name, self._mode = next(iter(self._model.modes.items()))

    def open(self, seed):
        required = {name: field for name, field in self._mode.start.items() if field.required}
        return self._client.open(self._name, seed=seed, **random_inputs(required, seed))

    def step(self, session, index):
        chunk = session.step(**self._inputs(index))
        return chunk.actions if chunk.frames is None else chunk.frames

    def foresee(self, session, index):
        """What that step will give, from a rollout."""
        inputs = {name: each if isinstance(each, str) else [[each]] for name, each in self._inputs(index).items()}
        (futures,) = session.rollout(steps=1, **inputs).values()
        return futures[0, 0]

    def _inputs(self, index):
        inputs = observation(index) if self._model.family == "dreamzero" else random_inputs(self._mode.inputs, index)
        return inputs | ({} if self._model.family == "matrix_game" else {"prompt": PROMPTS[index]})


@pytest.mark.parametrize("family", FAMILIES)
def test_moves_a_fork_a_rollout_and_a_killed_worker_change_no_number(family, tmp_path):
    arguments = [*FAMILIES[family](tmp_path), "--device", "cuda"]
    with Server(*arguments) as server, Client(server.url) as client:
        player, expected, largest = Player(client), [], 0
        session = player.open(seed=1)
        for index in range(len(PROMPTS)):
            expected.append(player.step(session, index))
            largest = max(largest, server.stats()["devices"]["cuda:0"]["session_state"])
    assert not np.array_equal(expected[-1], expected[-2])

    budget = f"cuda:0={int(1.3 * largest)}"  # For one session, and not for two.
    with Server(*arguments, "--memory-budget", budget) as server, Client(server.url) as client:
        player = Player(client)
        sessions, other = [player.open(seed=1)], player.open(seed=2)
        tiers = set()
        for index, numbers in enumerate(expected):
            if index == 2:
                sessions.append(sessions[0].fork())
            if index == 3:
                np.testing.assert_array_equal(player.foresee(sessions[0], index), numbers)
            if index == 4:
                server.kill_worker()
            for session in sessions:
                np.testing.assert_array_equal(player.step(session, index), numbers)
            player.step(other, index)
            tiers |= {(session.id, server.session(session.id)["tier"]) for session in sessions}
        assert tiers >= {(session.id, "host") for session in sessions}
        assert server.stats()["workers"][0]["restarts"] == 1
        assert "Traceback" not in server.log


@pytest.mark.long
def test_the_droid_recording_gives_the_authors_actions(reference_data):
    pytest.importorskip("av")
    droid = reference_data / "models/dreamzero/droid"
    with Server(droid / "checkpoint", "--device", "cuda", "--dtype", "float32") as server:
        command = [sys.executable, ROOT / "examples/replay_recording.py", reference_data / "recordings/droid"]
        command += ["--url", server.url, "--expected", droid / "expected.safetensors"]
        result = subprocess.run(command, capture_output=True, text=True)
        print(result.stdout)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("from the expected ones") == 9
        assert server.stats()["devices"]["cuda:0"]["weights"] > 0
