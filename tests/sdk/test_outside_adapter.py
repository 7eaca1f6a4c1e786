"""The guide's examples, installed and tested as their authors would."""

import ast
import shutil
import subprocess
import sys

import pytest
import torch

from examples.causal_wan import worldsvc_causal_wan
from testkit.releases import SELF_FORCING, SMALL, write_self_forcing
from tests.support.servers import ROOT, environment
from worldsvc.sdk import Repository, Step, Timing, Workspace, finish
from worldsvc.worker.models.discovery import find_adapters

CAUSAL_WAN = ROOT / "examples/causal_wan/worldsvc_causal_wan.py"


def install(example, folder):
    """Returns a folder that holds the installed package and its test."""
    source = shutil.copytree(ROOT / "examples" / example, folder / "source")
    target = folder / "installed"
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    shutil.copy(source / f"test_{example}.py", target)
    return target


def run_contract(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--rootdir", folder, *folder.glob("test_*.py"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment(PYTHONPATH=str(folder)), cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("example", [pytest.param("causal_wan", marks=pytest.mark.long), "ripples"])
def test_the_example_keeps_the_contract(example, tmp_path):
    result = run_contract(install(example, tmp_path))
    assert result.returncode == 0, result.stdout
    assert "9 passed, 1 skipped" in result.stdout  # It makes no one-shot video.


@pytest.mark.slow
def test_the_contract_catches_a_stored_tensor_that_is_written(tmp_path):
    module = install("ripples", tmp_path) / "worldsvc_ripples.py"
    stores = "torch.stack([surface, pond.water[0]])"
    module.write_text(module.read_text().replace(f"pond.water = {stores}", f"pond.water.copy_({stores})"))
    result = run_contract(module.parent, "-k", "fork or described")
    assert "1 failed, 1 passed" in result.stdout, result.stdout


def test_the_wan_example_is_short_and_is_in_the_guide_and_imports_only_the_sdk():
    code = CAUSAL_WAN.read_text()
    assert len(code.splitlines()) < 150
    assert code in (ROOT / "docs/adding-a-model.md").read_text()
    imports = [ast.unparse(node) for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [each for each in imports if "worldsvc" in each] == [
        "from worldsvc import sdk",
        "from worldsvc.sdk import wan",
    ]


def test_the_wan_example_gives_the_video_of_the_built_in_self_forcing(tmp_path):
    def play(adapter):
        model = adapter.load(torch.device("cpu"), torch.float32, Workspace())
        step = Step.for_job("play", Timing())
        finish(model.open(step, {}, 5))
        chunks = [finish(model.step(step, {"prompt": prompt})) for prompt in ("red", "red", "blue", "blue")]
        return torch.cat([chunk["frames"].tensor for chunk in chunks], dim=2)

    write_self_forcing(tmp_path)
    shutil.copyfile(SELF_FORCING / "model.safetensors", tmp_path / "causal_wan.safetensors")
    window = worldsvc_causal_wan.CACHED + worldsvc_causal_wan.CHUNK
    (built_in,) = find_adapters([str(tmp_path)], SMALL | {"window": str(window)})
    assert torch.equal(play(worldsvc_causal_wan.CausalWanAdapter(Repository(tmp_path), SMALL)), play(built_in))
