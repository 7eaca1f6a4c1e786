"""TAEHV's files with random weights, drawn as its conformance vectors say. The original's widths are fixed."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from testkit.releases import read

TAEHV = Path(__file__).parents[1] / "tests/data/taehv"


def draw_taehv(case, vectors=TAEHV):
    keys = vectors / "keys.json" if (vectors / "keys.json").exists() else TAEHV / "keys.json"
    random = np.random.default_rng(case["seed"])
    weights = {}
    for name, shape in (read(keys)[case["model"]]["tensors"] | case.get("shapes", {})).items():
        uniform = 2 * random.random(shape) - 1
        scale = case["gain"] * math.sqrt(3 / math.prod(shape[1:])) if name.endswith("weight") else 0.1
        weights[name] = torch.from_numpy(scale * uniform + (0.5 if name == "decoder.22.bias" else 0)).float()
    return weights


def write_taehv(folder, model="taew2_1"):
    """Returns the file, which has the released name."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{model}.safetensors"
    save_file(draw_taehv(read(TAEHV / "cases.json")[f"{model}_decode"]), file)
    return file
