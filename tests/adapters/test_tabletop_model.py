"""The shipped weights, through real sockets. `make evaluate` measures them on more seeds."""

import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image

from testkit.dreamzero import Local
from testkit.tabletop import is_intact, play, policy_succeeds, psnr
from tests.support.servers import ROOT, worldsvc
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.adapters.tabletop.training.__main__ import STEPS, Trainer
from worldsvc.client.gym import RemoteEnv

SEEDS = range(20)


def test_the_policy_follows_its_prompt(client):
    assert sum(policy_succeeds(client, seed) for seed in SEEDS) >= 18
    assert sum(policy_succeeds(client, seed, misled=True) for seed in SEEDS) <= 7


@pytest.mark.parametrize("executed", [1, 3, 4])
def test_an_openpi_client_succeeds_episode_after_episode_without_a_reset(server, executed):
    policy = WebsocketClientPolicy("127.0.0.1", server.port)
    env = TabletopEnv()
    successes = 0
    for seed in range(5):
        observation = env.reset(seed=seed)[0]
        done = False
        while not done:
            for action in policy.infer(observation)["actions"][:executed]:
                observation, _, terminated, truncated, info = env.step(action)
                done = terminated or truncated
        successes += info["success"]
    assert successes == 5


def test_the_policy_predicts_what_its_actions_do(client):
    env = TabletopEnv()
    observation, _ = env.reset(seed=1)
    session = client.open("policy")
    assert session.step(**observation).frames is None
    chunk = session.step(**observation, return_frames=True)
    assert psnr(chunk.frames, np.stack([env.step(action)[0]["image"] for action in chunk.actions])) > 28


@pytest.mark.slow
def test_play_follows_the_simulator_and_stays_intact(client):
    imagined, truth, _ = map(np.stack, zip(*(play(client, seed, 16) for seed in SEEDS), strict=True))
    assert psnr(imagined, truth[:, 1:]) >= max(26, psnr(truth[:, :1], truth[:, 1:]) + 6)
    assert all(is_intact(play(client, seed, 500)[0][-1]) for seed in range(2))


@pytest.mark.slow
def test_the_plan_agrees_with_stats_and_bytes_stay_flat(server, client):
    observation, _ = TabletopEnv().reset(seed=0)
    plan = json.loads(worldsvc("plan", "--prompt", observation["prompt"], "--json").stdout)["float32"]
    assert plan["tflops"] is None and plan["streams"] == min(int(0.9 / plan["stream_time"]), plan["sessions"])
    playing = client.open("play", image=observation["image"])
    acting = client.open("policy")
    undecoded = plan["items"].pop("decoder_latents")  # Held only by a session that skips its frames.
    for _ in range(2):
        for _ in range(10):
            playing.step(actions=np.ones((4, 2)))
            acting.step(**observation)
        held = [server.session(session.id)["items"] for session in (playing, acting)]
        assert held[0] | held[1] == plan["items"]
    totals = []
    for _ in range(40):
        playing.step(actions=np.ones((4, 2)), outputs=["latents"])
        items = server.session(playing.id)["items"]
        assert 0 < items["decoder_latents"] <= undecoded
        totals.append(sum(items.values()))
    assert plan["session"] - undecoded < max(totals) <= plan["session"]
    assert sum(file.stat().st_size for file in TabletopAdapter.built_in.iterdir()) <= 15e6


def test_a_remote_session_is_a_gymnasium_environment(server, client):
    env = RemoteEnv(client, lambda rng: TabletopEnv().reset(seed=int(rng.integers(100)))[0]["image"])
    check_env(env, skip_render_check=True)
    first, _ = env.reset(seed=0)
    frame, _, _, _, info = env.step([1, 0])
    assert info["frames"].shape == (4, 64, 64, 3) and is_intact(frame) and psnr(frame, first) < 26
    env.close()
    assert server.stats()["sessions"] == []


@pytest.mark.slow
def test_the_examples(server, tmp_path):
    def run(name, *arguments):
        command = [sys.executable, ROOT / "examples" / name, f"{server.url}", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert ": success after" in run("robot_loop.py")
    assert "181 frames" in run("game_loop.py", tmp_path / "game.gif")
    assert Image.open(tmp_path / "game.gif").n_frames > 100


def test_training_resumes_and_exports_a_checkpoint_that_loads(tmp_path, caplog, gradients):
    caplog.set_level("INFO")
    for steps in (2, 3, 3):
        trainer = Trainer(tmp_path)
        for part in STEPS:
            trainer.train(part, steps)
    assert [message.split(": ")[1] for message in caplog.messages] == ["step 2 of 2"] * 3 + ["step 3 of 3"] * 3
    trainer.export(tmp_path / "checkpoint")
    assert np.isfinite(Local(tmp_path / "checkpoint").infer(TabletopEnv().reset(seed=0)[0])["actions"]).all()
