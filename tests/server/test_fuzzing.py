"""Our decoders, given good data in which a few parts have been replaced. `make fuzz` tries many more, unseeded.

The server runs under a cap on memory, and each answer must come within the tests' patience.
"""

import contextlib
import copy
import io
import resource
import tempfile
import zipfile
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from testkit.dreamzero import Local
from tests.support.servers import OMNI, Server
from tests.support.videos import as_file, photo
from tests.support.workers import session_handlers
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client
from worldsvc.ipc.channel import encode_message
from worldsvc.ipc.messages import WorkerInfo
from worldsvc.metadata import session_key
from worldsvc.protocol.codec import pack
from worldsvc.state.manager import SessionRecord
from worldsvc.storage import journal
from worldsvc.worker.models.loading import LoadedModel
from worldsvc.worker.sessions.records import WorkerSession

SEEN = TabletopEnv().reset(seed=0)[0]
MEMORY_CAP = 1 << 30  # Above what each process holds at the start.
WORDS = ["tensor", "array", "dict", "ring", "dataclass", "set", "open", "step", "mark", "rewind", "policy", "parked"]
WORDS += ["float64", "qint8", "bool", "float4_e2m1fn_x2", "<U1", "|S4", "|b1", ">f2", "", "../x", "\0", "x" * 20_000]
LEAVES = st.one_of(
    st.sampled_from([None, True, 0, 1, -1, 3, 4, 64, 1 << 20, 1 << 31, 1 << 62, (1 << 64) - 1, -(1 << 63), *WORDS]),
    st.floats(),
    st.binary(max_size=20),
    st.text(max_size=8),
    st.sampled_from([msgpack.ExtType(1, b"x"), msgpack.Timestamp(1)]),
)
VALUES = LEAVES | st.lists(LEAVES, max_size=4) | st.dictionaries(st.sampled_from(WORDS), LEAVES, max_size=2)
REQUESTS = [
    {"type": "open", "model": "tabletop", "mode": "play", "seed": 1, "prompt": "", "inputs": {"image": SEEN["image"]}},
    {"type": "step", "step": 0, "token": "t", "format": "jpeg", "inputs": SEEN | {"return_frames": np.True_}},
    {"type": "step", "step": 0, "inputs": {"image": [as_file(photo(64, 64))] * 2, "state": [0.5, 0.5]}},
    {"type": "reset", "seed": 2, "prompt": "red", "inputs": {"image": as_file(photo(64, 64), "JPEG")}},
    {"type": "input", "input": 1, "inputs": SEEN},
    {"type": "stream", "fps": 1.5, "format": "h264"},
    *({"type": kind, "mark": "a", "token": "t"} for kind in ("mark", "rewind")),
]
ROBOT_REQUESTS = [
    SEEN | {"endpoint": "infer", "session_id": "a", "sampling_params": {"num_inference_steps": 1}},
    {"endpoint": "reset", "session_id": "a", "session_ids": ["a", 7]},
]
fuzzing = settings(suppress_health_check=list(HealthCheck))


def plain(value):
    return msgpack.unpackb(pack(value))


@st.composite
def changed(draw, original):
    """With up to three parts replaced, removed or repeated, at any depth."""
    root = [copy.deepcopy(original)]
    for _ in range(draw(st.integers(1, 3))):
        parent, key = root, 0
        while isinstance(node := parent[key], dict | list) and node and (parent is root or draw(st.integers(0, 7))):
            parent, key = node, draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        how = draw(st.sampled_from(["replace"] * 4 + ["remove", "repeat"]))
        if how == "remove" and parent is not root:
            del parent[key]
        elif how == "repeat" and isinstance(parent, list) and parent is not root:
            parent.insert(key, parent[key])
        else:
            parent[key] = draw(torn(node) if isinstance(node, bytes) and draw(st.booleans()) else VALUES)
    return root[0]


@st.composite
def torn(draw, data):
    """With a few bytes replaced by a few others, or cut short."""
    start, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
    return data[:start] + new + data[start + draw(st.sampled_from([len(new), len(new), 0, 1, len(data)])) :]


def messages(originals):
    originals = [plain(each) for each in originals]
    return st.sampled_from(originals).flatmap(lambda each: changed(each).map(msgpack.packb) | torn(msgpack.packb(each)))


@pytest.fixture(scope="module")
def capped():
    with Server("--hang-timeout", 20) as server:
        for process in map(psutil.Process, (server.process.pid, server.stats()["workers"][0]["pid"])):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + MEMORY_CAP,) * 2)
        yield server


@contextlib.contextmanager
def harming_nothing(server):
    yield
    assert server.http.get("/metrics").is_success
    server.close_sessions()
    stats = server.stats()
    assert (stats["sessions"], stats["total_nbytes"], stats["disk"]["session_state"]) == ([], 0, 0)
    assert (stats["workers"][0]["alive"], stats["workers"][0]["restarts"]) == (True, 0)


@pytest.mark.slow
@fuzzing
@given(st.data())
def test_a_session_request_is_answered_or_refused_and_is_never_a_bug(capped, data):
    requests = [each if each["type"] == "open" else each | {"session": "s" * 24} for each in REQUESTS]
    message, logged = data.draw(messages(requests)), len(capped.log)
    with harming_nothing(capped), capped.robot("/v1/session") as wire:
        session = wire.ask({"type": "open", "mode": "policy"})["session"]
        wire.send(message.replace(b"s" * 24, session.encode()))
        assert wire.receive()["type"] in ("session", "chunk", "closed", "error")
    assert "Traceback" not in capped.log[logged:]


@fuzzing
@given(messages(ROBOT_REQUESTS))
def test_a_robots_request_is_answered_or_refused_and_is_never_a_bug(capped, message):
    logged = len(capped.log)
    with capped.robot(OMNI) as robot, harming_nothing(capped):
        reply = robot.ask(message)
        assert reply.keys() & {"message", "status", "actions"} if isinstance(reply, dict) else np.isfinite(reply).all()
    assert "Traceback" not in capped.log[logged:]


@pytest.fixture(scope="module")
def exported(capped, tmp_path_factory):
    """A session with a snapshot, and changes of each kind after it: its records, and its tensors' files."""
    file = tmp_path_factory.mktemp("exported") / "session"
    with Client(capped.url) as client, client.open("policy") as session:
        session.step(**SEEN)
        session.mark("early")
        session.fork().close()  # That takes a snapshot.
        session.step(**SEEN)
        session.mark("late")
        session.rewind("early")
        session.export(file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    records = [msgpack.unpackb(each) for each in journal.parse(members.pop("journal"))]
    assert records[0]["blobs"] and [each["op"] for each in records[1:]] == ["step", "mark", "rewind"]
    return records, members


def as_journal(records):
    return b"".join(journal.parts([msgpack.packb(each) for each in (records if isinstance(records, list) else [])]))


def as_archive(records, tensors):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in {"journal": as_journal(records), **tensors}.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


@fuzzing
@given(st.data())
def test_an_import_is_opened_or_refused_and_harms_no_one(capped, exported, data):
    records, tensors = exported
    if data.draw(st.integers(0, 3)):
        file = as_archive(data.draw(changed(records)), tensors)
    else:  # Its headers are at its two ends.
        whole = as_archive(records, tensors)
        file = data.draw(torn(whole[:100])) + whole[100:-300] + data.draw(torn(whole[-300:]))
    with harming_nothing(capped):
        response = capped.http.post("/v1/sessions/import?id=a", content=file)
        assert response.status_code in (200, 409, 422, 507), response.text
        if response.is_success:
            with capped.robot(OMNI) as robot:
                reply = robot.infer("a", **SEEN)
            assert isinstance(reply, np.ndarray) and reply.shape == (4, 2), reply


@fuzzing
@given(st.data())
def test_a_torn_journal_gives_all_its_records_or_says_that_it_is_damaged(data):
    records = data.draw(st.lists(st.binary(min_size=1, max_size=30), min_size=1, max_size=4))
    try:
        read = journal.parse(data.draw(torn(b"".join(journal.parts(records)))))
    except journal.DamagedError:
        return
    assert read == records


@pytest.fixture(scope="module")
def loaded(exported):
    local = Local("tabletop")
    return LoadedModel(local.adapter.describe(), local.model, exported[0][0]["fingerprint"])


def check_that_a_worker_starts(loaded, session_id, content):
    key = session_key("", session_id)
    with tempfile.TemporaryDirectory() as folder:
        (file := journal.journal_path(Path(folder), key)).parent.mkdir()
        file.write_bytes(content)
        manager = session_handlers(loaded, Path(folder)).manager
        assert [each.key for each in manager.records(SessionRecord)] == [key] and file.exists()
        for session in manager.records(WorkerSession):
            assert session.metadata.mode in loaded.description.modes
            encode_message(0, WorkerInfo("cpu", sessions=[session.metadata]))  # The server must be told of it.


@fuzzing
@given(st.data())
def test_no_journal_keeps_a_worker_from_starting(exported, loaded, data):
    records = exported[0]
    check_that_a_worker_starts(loaded, records[0]["facts"]["id"], as_journal(data.draw(changed(records))))


@pytest.mark.parametrize("depth", [100, 400, 1000, 100_000])
@pytest.mark.parametrize("field", ["tree", "start", "reply"])
def test_no_depth_of_nesting_keeps_a_worker_from_starting(exported, loaded, field, depth):
    snapshot = exported[0][0]
    record = msgpack.packb(snapshot | {field: {"a": "nest"}}).replace(b"\xa4nest", b"\x91" * depth + b"\xc0")
    check_that_a_worker_starts(loaded, snapshot["facts"]["id"], b"".join(journal.parts([record])))


@pytest.mark.parametrize("facts", [{"created_at": float("nan")}, {"steps": (1 << 64) - 1}, {"mode": "other"}])
def test_an_import_with_impossible_facts_is_refused(capped, exported, facts):
    *records, last = exported[0]
    file = as_archive([*records, last | {"facts": last["facts"] | facts}], exported[1])
    with harming_nothing(capped):
        assert capped.http.post("/v1/sessions/import", content=file).json()["error"]["code"] == "session_damaged"


@pytest.mark.parametrize("changes", [0, 3])
@pytest.mark.parametrize("part", [-3, -2, -1], ids=["KV cache", "text context", "its bias"])
def test_an_import_whose_tensors_do_not_fit_the_model_is_refused(capped, exported, part, changes):
    """A replay does not sample again, so it need not touch them."""
    records = copy.deepcopy(exported[0][: 1 + changes])
    records[0]["blobs"][part]["shape"].remove(1)
    with harming_nothing(capped):
        response = capped.http.post("/v1/sessions/import", content=as_archive(records, exported[1]))
        assert response.status_code == 422 and "does not fit the model" in response.text


def test_an_archive_with_a_huge_directory_is_refused_before_that_is_read(capped, exported):
    file = as_archive(exported[0], exported[1] | {str(number).ljust(60_000): b"" for number in range(150)})
    with harming_nothing(capped):
        assert "lists more than a session holds" in capped.http.post("/v1/sessions/import", content=file).text
