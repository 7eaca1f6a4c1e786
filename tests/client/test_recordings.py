"""Recording an episode, and `worldsvc replay`."""

import io
import itertools
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from testkit.dreamzero import observation
from tests.support.servers import worldsvc
from tests.support.videos import as_file
from tests.support.worlds import PICTURE
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client, Controller, ServiceError

SCENE = TabletopEnv().reset(seed=0)[0]["image"]


def replay(server, folder, *flags):
    result = worldsvc("replay", folder, "--url", server.url, *flags)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout + result.stderr


def assert_replays_exactly(server, folder, steps):
    status, printed = replay(server, folder, "--tolerance", 0, "--levels", 0)
    assert status == 0 and f"{steps} steps" in printed, printed


@pytest.fixture
def game(client, tmp_path):
    """The folder of a recorded episode, and its frames."""
    moves = np.zeros((4, 2), np.float32)
    frames = []
    with client.record(tmp_path / "game", image=as_file(Image.fromarray(SCENE)), seed=3) as session:
        for index in range(5):
            moves += 0.17  # In place, as a caller may.
            if index == 1:
                session.mark("here")
            elif index == 3:
                session.rewind("here")
            elif index == 4:
                session.reset(seed=4, image=SCENE[::-1])
            frames.append(session.step(actions=moves).frames)
        session.step(actions=moves, outputs=["latents"])
    return tmp_path / "game", np.concatenate(frames)


def test_pandas_and_a_video_player_read_it_and_a_replay_finds_no_difference(server, game):
    folder, frames = game
    table = pd.read_json(folder / "episode.jsonl", lines=True)
    steps = table[table.request == "step"]
    assert table.request.tolist() == ["open", "step", "mark", "step", "step", "rewind", "step", "reset", "step", "step"]
    assert steps["index"].tolist() == [0, 1, 2, 1, 0, 1] and (steps.total_ms > 0).all()
    np.testing.assert_allclose(np.array(steps["input.actions"].tolist())[:5, 0, 0], 0.17 * np.arange(1, 6), rtol=1e-6)
    with pytest.importorskip("av").open(io.BytesIO((folder / "frames.mp4").read_bytes())) as video:
        np.testing.assert_array_equal([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)], frames)
    assert_replays_exactly(server, folder, 6)
    table.to_json(folder / "episode.jsonl", orient="records", lines=True, double_precision=15)
    assert replay(server, folder)[0] == 0
    assert server.stats()["sessions"] == []


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda lines: [*lines[:4], lines[4].replace("0.5", "-0.5"), *lines[5:]], "BEYOND 1, first at line 5"),
        (lambda lines: lines[:3] + lines[4:], "line 4 has step 2, where 1 is next"),
        (lambda lines: [*lines[:3], lines[3][:40]], "line 4 of episode.jsonl cannot be read"),
        (lambda lines: lines[1:], "the first must be `open`"),
        (lambda lines: [lines[0].replace('"tabletop"', '"other"'), *lines[1:]], "there is no model 'other'"),
        (lambda lines: [lines[0].replace("value-", "../game/none-"), *lines[1:]], "No such file"),
    ],
    ids=range(6),
)
def test_a_difference_or_a_damaged_table_is_reported_with_its_line(server, game, edit, expected):
    table = game[0] / "episode.jsonl"
    table.write_text("\n".join(edit(table.read_text().splitlines())))
    status, printed = replay(server, game[0])
    assert status == 1 and expected in printed, printed


def test_a_robots_cameras_and_prompts_are_recorded(server, client, tmp_path):
    with client.record(tmp_path / "steps", model="checkpoint") as session:
        actions = [session.step(**observation(index)).actions for index in range(3)]
        with pytest.raises(ServiceError, match="cannot be recorded"):
            session.stream()
    table = pd.read_json(tmp_path / "steps/episode.jsonl", lines=True, precise_float=True)
    np.testing.assert_array_equal(table["output.actions"][1:].tolist(), actions)
    assert table.prompt[1] == observation(0)["prompt"] and len(list(tmp_path.glob("steps/camera-*.mp4"))) == 3
    assert_replays_exactly(server, tmp_path / "steps", 3)


def test_a_controllers_steps_are_recorded(server, tmp_path):
    env = TabletopEnv()
    seen, _ = env.reset(seed=1)
    with Client(server.url) as client, Controller(client.record(tmp_path, "policy"), hz=30) as robot:
        for _ in range(20):
            seen = env.step(robot.act(**seen))[0]
            time.sleep(1 / 30)
    rows = [json.loads(line) for line in (tmp_path / "episode.jsonl").read_text().splitlines()]
    assert any(row.get("control", {}).get("promised") for row in rows)
    assert_replays_exactly(server, tmp_path, len(rows) - 1)


def test_a_stream_is_recorded_as_its_steps_and_another_model_differs(worlds, tmp_path):
    with Client(worlds.url) as client, client.record(tmp_path, model="universal", image=PICTURE) as session:
        session.step()
        with session.stream(fps=60, partial=True) as stream:
            pushed = stream.push(keyboard=[[]] * 11 + [["back", "left"]], mouse=[0, 0.1])
            whole = (chunk for chunk in stream if chunk.input == pushed and not chunk.partial)
            assert len(list(itertools.islice(whole, 2))) == 2
    assert_replays_exactly(worlds, tmp_path, len((tmp_path / "episode.jsonl").read_text().splitlines()) - 1)
    status, printed = replay(worlds, tmp_path, "--model", "templerun")
    assert status == 1 and "'frames': largest difference" in printed and "BEYOND 1, first at line 2" in printed


def test_a_killed_script_leaves_a_recording_that_replays(server, tmp_path):
    code = f"""if True:
        import os, pathlib, time, numpy, worldsvc.client
        client = worldsvc.client.Client({server.url!r})
        session = client.record({str(tmp_path)!r}, image=numpy.zeros((64, 64, 3), "uint8"))
        for _ in range(4):
            session.step(actions=[[1, 0]] * 4)
        while len(pathlib.Path({str(tmp_path)!r}, "episode.jsonl").read_text().splitlines()) < 5:
            time.sleep(0.01)
        os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", code], timeout=60)
    _, printed = replay(server, tmp_path)
    assert "3 steps" in printed and "within 1" in printed and "frames.mp4 ends before frame 16" in printed


def test_a_folder_in_use_and_a_folder_that_is_no_recording_are_refused(server, client, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="is not empty"):
        client.record(tmp_path, image=SCENE)
    assert server.stats()["sessions"] == []
    status, printed = replay(server, tmp_path)
    assert status and "is not a recording" in printed
