"""A worker in this process, so that a test decides which requests are waiting together."""

import math

import numpy as np
import pytest
import torch

from tests.support.workers import LocalWorker, failed
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.adapters.tabletop.model import TabletopState
from worldsvc.worker.models.discovery import find_adapters

PROMPTS = ("reach the red disc", "blue", "please go to the green disc now")


class Bench(LocalWorker):
    """A session's name begins with its mode, and ends with two digits that choose its scene."""

    def __init__(self, folder, **settings):
        super().__init__(folder, "tabletop", **settings)
        self.batches = []
        self.networks = self.loaded.model.networks
        self.networks.vae.post_quant_conv.register_forward_pre_hook(lambda _, x: self.batches.append(x[0].shape[1]))

    def open(self, *names):
        for name in names:
            self.send_open(name, mode=name.split()[0], image=scene(name)["image"])
        self.run()

    def step(self, name, index=0):
        number = int(name[-2:])
        if name.startswith("play"):
            return self.send_step(name, actions=np.full((4, 2), [np.sin(index / 3 + number), np.cos(number)]))
        observation = scene(name, index)
        return self.send_step(name, PROMPTS[number % 3], image=observation["image"][None], state=observation["state"])

    def state(self, name):
        return TabletopState(self.metadata[name].key, self.manager)


def scene(name, index=0):
    return TabletopEnv().reset(seed=int(name[-2:]) + index)[0]


def episodes(bench, names, rounds):
    """Sessions join and leave at different rounds. Gives each one's latents and actions."""
    results = []
    for index in range(rounds):
        present = [name for number, name in enumerate(names) if number % 4 <= index < rounds - number % 3]
        bench.open(*(name for name in present if name not in bench.metadata))
        calls = [bench.step(name, index) for name in present]
        bench.run()
        for name, call in zip(present, calls, strict=True):
            actions = bench.replies[call].outputs.get("actions", [])
            results += [bench.state(name).newest(1).flatten(), torch.tensor(actions).flatten()]
    return torch.cat(results)


@pytest.mark.slow
def test_sessions_at_different_positions_and_with_different_prompts_equal_solo_runs(tmp_path):
    names = [f"play {number:02}" for number in range(10)] + [f"policy {number:02}" for number in range(6)]
    together = Bench(tmp_path / "a")
    alone = Bench(tmp_path / "b", max_batch=1)
    torch.testing.assert_close(episodes(together, names, 12), episodes(alone, names, 12), rtol=0, atol=1e-4)
    assert (max(together.batches), max(alone.batches)) == (10, 1)
    held = [each.worker.stats().sessions for each in (together, alone)]
    assert [each["exclusive_nbytes"] for each in held[0].values()] == [each["nbytes"] for each in held[1].values()]


def test_a_batch_never_exceeds_the_budget_or_waits_for_ever(tmp_path):
    budget = 3 * find_adapters(["tabletop"], {})[0].plan(torch.float32).session
    names = [f"play {number:02}" for number in range(8)]
    tight = Bench(tmp_path / "a", memory_budget={"cpu": budget})
    alone = Bench(tmp_path / "b", max_batch=1)
    frames = []
    for bench in (tight, alone):
        bench.open(*names)
        calls = [bench.step(name, index) for index in range(3) for name in names]
        bench.run(until=lambda: tight.manager.report()[0].get("cpu", 0) > budget)
        frames.append([bench.replies[call].outputs["frames"]["data"] for call in calls])
    assert np.abs(np.subtract(*np.int16(frames))).max() <= 1
    assert max(tight.batches) > 1


def test_a_session_that_fails_or_is_closed_takes_no_other_with_it(tmp_path):
    bench = Bench(tmp_path)
    names = [f"play {number:02}" for number in range(4)]
    bench.open(*names)
    calls = [bench.step(name) for name in names]
    bench.run(until=lambda: bench.batches[-1] == 4)
    bench.close(names[0])
    bench.run()
    assert [failed(bench.replies[call]) for call in calls] == [True, False, False, False]

    def refuse(_, given):
        if given[0].isnan().any():
            raise ValueError("poisoned")

    bench.networks.vae.post_quant_conv.register_forward_pre_hook(refuse)
    bench.state(names[1]).append_vae_encoder_chunk(torch.full((1, 16, 1, 8, 8), math.nan))
    calls = [bench.step(name) for name in names[1:]]
    bench.run()
    assert [failed(bench.replies[call]) for call in calls] == [True, False, False]


@pytest.mark.parametrize("fails", [False, True])
def test_the_reply_comes_before_the_commit_pass_which_is_tried_again_if_it_fails(tmp_path, monkeypatch, fails):
    bench = Bench(tmp_path, max_batch=1)
    bench.open("play a00", "play b00")
    call = bench.step("play a00")
    with monkeypatch.context() as patch:
        bench.run(until=lambda: call in bench.replies)
        assert bench.state("play a00").position == 1
        if fails:
            patch.setattr(bench.networks.network, "commit", None)
            patch.setattr(bench.networks.network.transformer.blocks[0], "attend", None)
        bench.run()
        assert bench.state("play a00").position == 2 - fails
    calls = [bench.step("play b00"), bench.step("play b00", 1), bench.step("play a00", 1)]
    bench.run()
    np.testing.assert_array_equal(*(bench.replies[call].outputs["frames"]["data"] for call in calls[1:]))


def test_only_a_step_that_ran_alone_says_what_a_step_costs(tmp_path):
    bench = Bench(tmp_path)
    bench.open("play 01", "play 02")
    together = [bench.step(name) for name in ("play 01", "play 02")]
    assert [bench.answer(call).device_seconds for call in together] == [None, None]
    assert bench.answer(bench.step("play 01")).device_seconds > 0
