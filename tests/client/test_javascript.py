"""The JavaScript client, installed with npm into a new project. `tests/page` has it in a browser."""

import os
import shutil
import subprocess

import pytest

from tests.support.servers import PUPPET, ROOT, Server

pytestmark = pytest.mark.installs

PACKAGE = ROOT / "clients/javascript"
TSC = PACKAGE / "node_modules/.bin/tsc"


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_package(root):
    """As a fresh clone has it."""
    return shutil.copytree(PACKAGE, root / "clients/javascript", ignore=shutil.ignore_patterns("node_modules"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = shutil.copytree(PACKAGE / "test", tmp_path_factory.mktemp("site") / "project")
    (folder / "package.json").write_text('{"type": "module"}')
    run("npm", "install", copy_package(tmp_path_factory.mktemp("clone")), cwd=folder)
    return folder


@pytest.mark.parametrize("sockets", ["node's", "ws"])
def test_in_node(project, sockets):
    with Server("tabletop", PUPPET, "--api-key", "sécret") as server:
        variables = {"PORT": str(server.port), "START_IMAGE": str(ROOT / "examples/website/start.png")}
        if sockets == "ws":
            variables["WS_PACKAGE"] = str(PACKAGE / "node_modules/ws/wrapper.mjs")
        flags = [] if sockets == "ws" else ["--experimental-websocket"]
        assert "# pass 8" in run("node", *flags, "--test-reporter=tap", "client.test.js", cwd=project, **variables)


def test_its_types(project):
    run(TSC, "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "types.ts", cwd=project)


def test_the_committed_bundles_are_those_of_the_source(tmp_path):
    def built(root):
        files = [*(root / "clients/javascript/dist").iterdir(), root / "worldsvc/server/static/worldsvc.js"]
        return {file.relative_to(root): file.read_bytes() for file in files}

    copy = copy_package(tmp_path)
    shutil.rmtree(copy / "dist")
    (copy / "node_modules").symlink_to(PACKAGE / "node_modules")
    run("npm", "run", "bundle", cwd=copy)
    assert built(tmp_path) == built(ROOT), "run `make javascript`"
