"""What the release stored opens whole, and goes on as it did there."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import shutil
import tarfile

import numpy as np
import pytest

from testkit.dreamzero import CHECKPOINT, assert_matches, observation
from testkit.paths import DATA
from tests.compatibility.episodes import SAMPLES, error_in_tolerances, go_on, go_on_as_a_robot
from tests.compatibility.release import RELEASE
from tests.support.servers import PUPPET, Server, until
from worldsvc.client import Client, ServiceError

EPISODES = {name: episode for sample in SAMPLES.values() for name, episode in sample.episodes.items()}
SAMPLE_OF = {name: key for key, sample in SAMPLES.items() for name in sample.episodes}


class Stored:
    """An unpacked sample. Today's server is started on its state folder when a test first needs it."""

    def __init__(self, folder, servers):
        self.folder = folder
        self.sample = SAMPLES[folder.name]
        self.index = json.loads((folder / "index.json").read_text())
        self.expected = dict(np.load(folder / "expected.npz"))
        self._servers = servers

    @functools.cached_property
    def server(self):
        arguments = self.sample.arguments(self.folder.parent / "models", self.folder / "state")
        other_key = ("--api-key", "another-key") if self.sample.key else ()
        return self._servers.enter_context(Server(*arguments, *other_key, "--device", "cpu"))

    @functools.cached_property
    def client(self):
        return self._servers.enter_context(Client(self.server.url, self.sample.key))

    def assert_goes_on(self, name, outputs):
        errors = {place: error_in_tolerances(each, self.expected[f"{name}/{place}"]) for place, each in outputs.items()}
        assert all(error <= 1 for error in errors.values()), errors

    def digest(self, route):
        return hashlib.sha256(self.server.http.get(route).raise_for_status().content).hexdigest()


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with contextlib.ExitStack() as servers:
        yield {name: Stored(folder / name, servers) for name in SAMPLES}


@pytest.mark.parametrize("name", EPISODES)
def test_a_stored_session_goes_on(samples, name):
    stored = samples[SAMPLE_OF[name]]
    episode = EPISODES[name]
    if episode.is_robot:
        with stored.server.robot(model=episode.model) as robot:
            outputs = go_on_as_a_robot(robot, name, episode)
    else:
        outputs = go_on(stored.client.attach(stored.index["sessions"][name]), episode)
    stored.assert_goes_on(name, outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", EPISODES)
def test_an_export_goes_on(samples, name):
    stored = samples[SAMPLE_OF[name]]
    with stored.client.import_session(stored.folder / f"exports/{name}.zip") as session:
        stored.assert_goes_on(name, go_on(session, EPISODES[name]))


def test_a_fork_that_shares_its_parents_files_goes_on(samples):
    stored = samples["defaults"]
    with stored.client.attach(stored.index["fork"]) as fork:
        stored.assert_goes_on("matrix-game", go_on(fork, EPISODES["matrix-game"]))


# These changes cannot show. A new window of DreamZero forgets the calls before it, and its streaming encoder holds a
# frame back until it has four.
UNSEEN = {("dreamzero", "snapshot"), ("dreamzero-robot", "snapshot"), ("dreamzero-streaming", "journal")}


@pytest.mark.parametrize(("name", "part"), sorted({*itertools.product(EPISODES, ["snapshot", "journal"])} - UNSEEN))
def test_the_tolerance_tells_another_history_apart(samples, name, part):
    """The release also ran each episode with one earlier input changed, and with the same seed and last inputs."""
    expected = samples[SAMPLE_OF[name]].expected
    assert error_in_tolerances(expected[f"{name}/with another {part}"], expected[f"{name}/present"]) > 2


def test_a_session_stays_with_its_key(samples):
    stored = samples["with-a-key"]
    with Client(stored.server.url, "another-key") as stranger, pytest.raises(ServiceError) as refusal:
        stranger.attach(stored.index["sessions"]["dreamzero-streaming"])
    assert refusal.value.code == "unknown_session"


def test_finished_jobs_keep_their_records_and_files(samples):
    stored = samples["defaults"]
    files = dict(stored.index["image"])
    for finished in stored.index["finished"]:
        record = stored.server.http.get(f"/v1/videos/{finished['job']['id']}").json()
        assert {name: record.get(name) for name in finished["job"]} == finished["job"]
        files |= finished["files"]
    assert len(files) == 5
    assert {route: stored.digest(route) for route in files} == files


@pytest.mark.parametrize("number", range(3))
def test_a_queued_job_runs_and_gives_the_releases_frames(samples, number):
    stored = samples["defaults"]
    job_id = stored.index["unfinished"][number]["id"]
    until(lambda: stored.server.http.get(f"/v1/videos/{job_id}").raise_for_status().json()["completed_at"])
    content = stored.server.http.get(f"/v1/videos/{job_id}/content").raise_for_status().content
    assert error_in_tolerances(np.load(io.BytesIO(content)), stored.expected[job_id]) <= 1


@pytest.mark.slow
def test_the_earliest_sample_of_format_version_1_goes_on(tmp_path):
    """It holds six calls of DreamZero's episode, as a state folder and as an export, and a queued job."""
    state = shutil.copytree(DATA / "stored/v1/state", tmp_path / "state")
    with Server(CHECKPOINT, "--state-dir", state) as server, Client(server.url) as client:
        for session in (client.attach("a"), client.import_session(DATA / "stored/v1/export.zip")):
            assert_matches(session.step(**observation(6)).actions, 6)
        until(lambda: [job["status"] for job in server.http.get("/v1/videos").json()["data"]] == ["completed"])


def test_the_sample_of_format_version_2_goes_on(tmp_path):
    state = shutil.copytree(DATA / "stored/v2/state", tmp_path / "state")
    with Server(PUPPET, "--state-dir", state) as server, Client(server.url) as client:
        assert client.attach("a").step().actions.item() == 37
