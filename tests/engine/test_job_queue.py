"""Keys share the queue, and what it has accepted or finished is on the disk."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.servers import PUPPET, Server, until
from tests.support.spy import SpiedServer
from tests.support.videos import as_file, photo, post


def submit(server, key, prompt="go"):
    return server.http.post("/v1/videos", json={"prompt": prompt}, headers={"Authorization": f"Bearer {key}"})


def status(server, job, key="none"):
    return server.http.get(f"/v1/videos/{job['id']}", headers={"Authorization": f"Bearer {key}"}).json()["status"]


@pytest.mark.parametrize(
    ("keys", "max_jobs", "share"), [("", 4, 4), ("a", 4, 4), ("a a", 4, 4), ("a b", 5, 2), ("a b", 1, 1)]
)
def test_one_of_several_keys_may_hold_half_of_the_queue(tmp_path, keys, max_jobs, share):
    flags = [word for key in keys.split() for word in ("--api-key", key)]
    with Server(PUPPET, "--max-jobs", max_jobs, *flags) as server, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: submit(server, "a", f"wait for {tmp_path}/never"), range(8)))
        refusals = [answer.json()["error"] for answer in answers if answer.status_code == 429]
        assert len(refusals) == 8 - share and {each["code"] for each in refusals} == {"queue_full"}
        if share < max_jobs:
            assert "its share of the queue, 2 of 5 jobs" in refusals[0]["message"]
            assert submit(server, "b").is_success


def test_keys_take_turns(tmp_path):
    log = tmp_path / "log"
    with Server(PUPPET, "--api-key", "a", "--api-key", "b", "--perf-log", log) as server:
        first = submit(server, "a", f"wait for {tmp_path}/gate").json()
        until(lambda: status(server, first, "a") == "in_progress")
        a2, a3, b1, b2 = (submit(server, key).json() for key in "aabb")
        (tmp_path / "gate").touch()
        until(lambda: status(server, a3, "a") == status(server, b2, "b") == "completed")
    ran = [json.loads(line)["request_id"] for line in log.read_text().splitlines()]
    assert ran == [job["id"] for job in (first, b1, a2, b2, a3)]


def test_a_jobs_files_are_synced_before_the_record_that_relies_on_them(tmp_path):
    with SpiedServer("tabletop", "--state-dir", tmp_path) as server:
        job = post(server, image=as_file(photo()), prompt="red", num_frames=1).json()
        until(lambda: status(server, job) == "completed")
        server.http.delete(f"/v1/videos/{job['id']}")
        events = [each for each in server.events("sync", "rename", "delete") if "/jobs" in each.subject]
    assert not any(event.is_on_loop for event in events)
    steps = [f"{event.kind} {Path(event.subject).name.replace(job['id'], 'folder')}" for event in events]

    def written(name):
        return [f"sync {name}.partial", f"rename {name}", "sync folder"]

    accepted = [*written("image"), *written("job.json"), "sync jobs"]
    started = written("job.json")
    finished = ["sync 0.mp4", "sync folder", *written("0.jpg"), *written("job.json"), "delete image"]
    deleted = ["delete job.json", "sync folder", "delete folder"]
    clean_ups = {f"delete {name}.partial" for name in ("image", "job.json", "0.jpg")}
    assert [step for step in steps if step not in clean_ups] == accepted + started + finished + deleted


def test_clients_hear_of_a_job_and_of_its_end_only_after_the_sync(tmp_path):
    with SpiedServer(PUPPET) as server, ThreadPoolExecutor() as pool:
        server.forget_events()
        with server.holding("sync"):
            answer = pool.submit(post, server, prompt=f"wait for {tmp_path}/gate")
            until(lambda: server.events("sync"))
            assert server.http.get("/v1/videos").json()["data"] == [] and not answer.done()
        job = answer.result().json()
        until(lambda: server.http.get(f"/v1/videos/{job['id']}").json()["progress"] == 50)
        server.forget_events()
        with server.holding("delete"):  # Each write of a record ends by clearing away its partial file.
            (tmp_path / "gate").touch()
            until(lambda: server.events("delete"))
            assert status(server, job) == "in_progress"
        until(lambda: status(server, job) == "completed")
