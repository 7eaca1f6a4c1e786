"""The SDK's names are a promise, so adding or removing one must be deliberate."""

import ast
import re
from importlib import import_module

import pytest

from tests.support.servers import ROOT, python

SDK = """
    Adapter AudioOffer AudioRequest CheckpointFile Control Description Field Generation Image ImageOffer
    ImageRequest Item JobRequest LatentBuffer Loras MemoryPlan Mode Model Output Policy Progress ProgressLog
    Repository ServiceError
    SessionState SessionStateManager SessionView Slices Source StartupError Step Timing Values Video VideoOffer
    VideoRequest Weights Workspace bad_input finish parse_config place_network read_controls to_device video_request
    weight_bytes
"""
WAN = """
    FRAMES_PER_LATENT PATCH TRAINING_STEPS WAN_1_3B WAN_14B WAN_21_VAE WAN_22_VAE ChunkConditions ClipConfig
    Conditions Context FewStepSampler ImageEncoder ImageEncoderFile PromptTokenizer Renoising TextConfig TextEncoder
    TextEncoderFile TimeEmbedding TransformerConfig TransformerFile UniPC VaeConfig VaeFile VideoSize WanTransformer
    WanVae attend batched fit_image rope shift_sigma Taehv TaehvConfig TaehvFile resize_bicubic
"""
PROMISED = {"worldsvc.sdk": set(SDK.split()), "worldsvc.sdk.wan": set(WAN.split())}


def imported_by_adapters():
    """Each of worldsvc's names that a built-in adapter imports from outside `adapters/`, with its module in front."""
    names = set()
    for file in (ROOT / "adapters").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{each.name}" for each in node.names}
            elif isinstance(node, ast.Import):
                names |= {each.name for each in node.names}
    return {name for name in names if name.startswith("worldsvc") and not name.startswith("worldsvc.adapters.")}


@pytest.mark.parametrize("module", PROMISED)
def test_it_offers_exactly_the_promised_names(module):
    offered = import_module(module)
    assert set(offered.__all__) == PROMISED[module]
    assert [name for name in offered.__all__ if not hasattr(offered, name)] == []


@pytest.mark.parametrize("module", PROMISED)
def test_the_guide_lists_exactly_those_names(module):
    guide = (ROOT / "docs/adding-a-model.md").read_text()
    section = guide.partition(f"### The names in `{module}`")[2].partition("\n#")[0]
    second_column = [row.split("|")[2] for row in section.splitlines() if row.startswith("|")]
    assert set(re.findall(r"`(\w+)`", " ".join(second_column))) == PROMISED[module]


def test_the_built_in_adapters_import_only_promised_names_and_need_them_all():
    promised = {f"{module}.{name}" for module, names in PROMISED.items() for name in names}
    assert imported_by_adapters() == promised


def test_importing_it_imports_neither_diffusers_nor_transformers():
    """Each takes seconds, and every installed adapter is imported whenever a model is looked up."""
    code = "import sys, worldsvc.sdk.wan; print(sorted({'diffusers', 'transformers'} & sys.modules.keys()))"
    assert python(code).strip() == "[]"
