import shutil
import socket

import pytest

from tests.dreamzero import CHECKPOINT
from tests.servers import worldsvc
from worldsvc.protocol.errors import StartupError
from worldsvc.protocol.sizes import parse_bytes
from worldsvc.settings import read_settings


def refusal(*arguments):
    result = worldsvc(*arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_an_incomplete_checkpoint_stops_start_up_with_one_line(tmp_path):
    (shutil.copytree(CHECKPOINT, tmp_path / "model") / "model-00003-of-00003.safetensors").unlink()
    assert "model-00003-of-00003.safetensors" in refusal("serve", tmp_path / "model", "--port", 0)


def test_common_mistakes_get_one_line():
    assert "no/such is not a folder" in refusal("plan", "no/such")
    assert "cuda:63" in refusal("plan", CHECKPOINT, "--device", "cuda:63")
    assert "KEY=VALUE" in refusal("serve", CHECKPOINT, "--option", "streaming")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve", CHECKPOINT, "--port", taken.getsockname()[1])
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "cannot read /stats" in refusal("stats", "--port", silent.getsockname()[1])


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    file = tmp_path / "worldsvc.toml"
    text = 'port = 1\ndtype = "float16"\nrobot-reply = "map"\n[option]\nstep_cache = 5\nhistory = "reference"\n'
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("WORLDSVC_PORT", "2")
    monkeypatch.setenv("WORLDSVC_DTYPE", "float32")
    settings = read_settings({"port": 0, "host": None, "option": ("history=streaming",)}, file)
    assert (settings.port, settings.dtype, settings.robot_reply, settings.host) == (0, "float32", "map", "127.0.0.1")
    assert settings.option == {"step_cache": "5", "history": "streaming"}


def test_a_wrong_key_in_the_file_is_named(tmp_path):
    (tmp_path / "worldsvc.toml").write_text("prot = 1")
    with pytest.raises(StartupError, match=r"worldsvc.toml: prot: unknown key"):
        read_settings({}, tmp_path / "worldsvc.toml")


def test_sizes_are_read_as_people_type_them():
    assert {parse_bytes(text) for text in ("4G", "4 GiB", "4gb", "4096MiB", str(4 << 30))} == {4 << 30}
    with pytest.raises(ValueError, match="4,5G"):
        parse_bytes("4,5G")
