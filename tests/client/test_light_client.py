"""`pip install ./clients/python` into an empty environment. `CLIENT_PYTHON` names its Python."""

import ast
import json
import os
import subprocess
import sys
import textwrap
import zipfile

import pytest

from tests.support.servers import ROOT
from worldsvc.adapters.tabletop import TabletopEnv

pytestmark = pytest.mark.installs

CLIENT = ROOT / "clients/python"
OLDEST = ["numpy==1.24.*" if "CLIENT_PYTHON" in os.environ else "numpy<2", "websockets==15.0", "msgpack==1.0.*"]
ONLY_ON_UNIX = {"fcntl", "resource", "signal", "pwd", "grp", "termios", "select", "mmap"}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(os.environ.get("CLIENT_PYTHON", sys.executable), "-m", "venv", folder)
    run(folder / "bin/pip", "install", CLIENT, *OLDEST)
    return folder / "bin/python"


def test_it_brings_three_packages_and_drives_the_controller(python, server, tmp_path):
    installed = {each["name"] for each in json.loads(run(python, "-m", "pip", "list", "--format=json"))}
    assert installed - {"pip", "setuptools"} == {"worldsvc-client", "numpy", "msgpack", "websockets"}

    env = TabletopEnv()
    seen, _ = env.reset(seed=0)
    done = False
    command = [python, "-I", ROOT / "tests/client/light_robot.py", server.url, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as robot:
        while not done:
            print(json.dumps(seen, default=lambda array: array.tolist()), file=robot.stdin, flush=True)
            seen, _, terminated, truncated, info = env.step(json.loads(robot.stdout.readline()))
            done = terminated or truncated
        robot.communicate("null\n")
    assert (robot.returncode, info["success"]) == (0, True)


def test_the_extras(python, server, tmp_path):
    run(python, "-m", "pip", "install", f"{CLIENT}[jpeg,h264,gym]", *OLDEST)
    code = """
        import sys, numpy as np
        from worldsvc.client import Client
        from worldsvc.client.gym import RemoteVectorEnv

        image = np.full((80, 80, 3), 30, np.uint8)
        with Client(sys.argv[1]) as client:
            forms = [client.open(image=image, seed=0, format=form) for form in ("raw", "jpeg", "h264")]
            raw, *lossy = [each.step(actions=np.zeros((4, 2))).frames.astype(int) for each in forms]
            assert all(np.abs(frames - raw).mean() < 3 for frames in lossy)
            with client.record("recording", image=image) as recorded:
                recorded.step(actions=np.zeros((4, 2)))
            envs = RemoteVectorEnv(client, image, 2)
            envs.reset(seed=0)
            print(envs.step(envs.action_space.sample())[0].shape)
    """
    assert run(python, "-I", "-c", textwrap.dedent(code), server.url, cwd=tmp_path).strip() == "(2, 64, 64, 3)"
    assert (tmp_path / "recording/frames.mp4").stat().st_size


def test_a_git_url_gives_a_wheel_for_every_system(tmp_path):
    clone = tmp_path / "clone"
    run("git", "init", clone)
    git = [
        "git",
        f"--git-dir={clone}/.git",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@test",
    ]
    run(*git, "add", "clients/python", "worldsvc", "LICENSE", cwd=ROOT)
    run(*git, "commit", "--message", "The source")
    url = f"git+{clone.as_uri()}#subdirectory=clients/python"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, url)
    (file,) = tmp_path.glob("worldsvc_client-*-py3-none-any.whl")
    with zipfile.ZipFile(file) as wheel:
        sources = {name: wheel.read(name) for name in wheel.namelist() if name.endswith(".py")}
    assert "worldsvc/client/control/controllers.py" in sources
    assert sources == {name: (ROOT / name).read_bytes() for name in sources}
    nodes = [node for source in sources.values() for node in ast.walk(ast.parse(source, feature_version=(3, 10)))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    attributes = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    assert not imported & ONLY_ON_UNIX
    assert {name for name in attributes if name.startswith("os.")} == {"os.getpid"}
