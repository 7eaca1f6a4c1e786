"""What `/stats` says while a worker is stopped."""

import shutil

import numpy as np
import psutil
import pytest

from tests.support.servers import PUPPET, Server, until, worldsvc
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.client import Client


@pytest.mark.slow
@pytest.mark.parametrize("was_asked_before", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_dead_workers_bytes_on_disk_are_still_counted(tmp_path, was_asked_before):
    model = shutil.copytree(TabletopAdapter.built_in, tmp_path / "model")
    with Server(model, "--state-dir", tmp_path / "state", cold=True) as server, Client(server.url) as client:
        session = client.open("play", image=np.zeros((64, 64, 3), np.uint8))
        session.step(actions=np.zeros((4, 2)))
        session.fork().step(actions=np.zeros((4, 2)))
        before = server.stats() if was_asked_before else None
        model.rename(tmp_path / "away")  # So that no replacement can load.
        for process in psutil.Process(server.process.pid).children():  # With `cold`, that is the worker.
            process.kill()
        until(lambda: "starting another" in server.log)
        stale = server.stats()
        in_the_folder = sum(file.stat().st_size for file in (tmp_path / "state").rglob("*") if file.is_file())
        assert "worldsvc_stale 1.0" in server.http.get("/metrics").text
        if was_asked_before:
            assert "worker 0 is loading or does not answer" in worldsvc("stats", "--url", server.url).stdout
        (tmp_path / "away").rename(model)
        after = until(lambda: not (stats := server.stats())["stale"] and stats)
    assert stale["stale"] and stale["workers"][0]["stale"] and not after["workers"][0]["stale"]
    # The replacement clears away a snapshot that the kill has cut short.
    assert in_the_folder >= stale["disk"]["session_state"] >= after["disk"]["session_state"] > 0
    assert stale["disk"]["budget"] > 0 and stale["total_nbytes"] == 0
    if was_asked_before:
        assert [each["disk_nbytes"] for each in stale["sessions"]] == [
            each["disk_nbytes"] for each in before["sessions"]
        ]


@pytest.mark.slow
def test_a_silent_worker_keeps_its_last_figures():
    with Server(PUPPET) as server, Client(server.url) as client:
        client.open().step()
        before = server.stats()
        worker = psutil.Process(before["workers"][0]["pid"])
        worker.suspend()
        try:
            silent = server.stats()
        finally:
            worker.resume()
        assert not server.stats()["stale"]
    assert before["total_nbytes"] > 0
    assert silent == before | {"stale": True, "workers": [before["workers"][0] | {"alive": False, "stale": True}]}
