"""LoRAs under a family's native names, which go through diffusers' converters."""

import pytest
import torch
from safetensors.torch import save_file

from testkit import tiny_pipelines
from worldsvc.protocol.errors import ServiceError
from worldsvc.protocol.loras import LoraUse
from worldsvc.sdk import Loras

RANK = 4
KOHYA = {
    "lora_unet_double_blocks_0_img_attn_proj": ("transformer", "transformer_blocks.0.attn.to_out.0"),
    "lora_unet_final_layer_linear": ("transformer", "proj_out"),
    "lora_te1_text_model_encoder_layers_0_mlp_fc1": ("text_encoder", "encoder.layers.0.mlp.fc1"),
    "lora_te3_encoder_block_0_layer_0_SelfAttention_q": ("text_encoder_2", "encoder.block.0.layer.0.SelfAttention.q"),
}


def merge(networks, file, tensors, loader="FluxLoraLoaderMixin", metadata=None, **use):
    save_file(tensors, file, metadata)
    with torch.inference_mode():
        list(Loras(networks, loader).merge([LoraUse(name="x", file=str(file), strength=2, target="all", **use)]))


@pytest.mark.parametrize("asked_alpha", [None, 6.0])
def test_kohyas_flux_file_with_both_encoders_and_an_alpha_for_each_layer(tmp_path, asked_alpha):
    networks = {name: tiny_pipelines.build("flux").components[name] for name, _ in KOHYA.values()}
    tensors = {"nowhere.lora_down.weight": torch.ones(RANK, 2), "nowhere.lora_up.weight": torch.zeros(2, RANK)}
    tensors = {f"text_encoders.t5xxl.transformer.{name}": each for name, each in tensors.items()}
    expected = {}
    for alpha, (name, (network, layer)) in enumerate(KOHYA.items(), start=1):
        weight = getattr(networks[network], "text_model", networks[network]).get_submodule(layer).weight
        down, up = torch.randn(RANK, weight.shape[1]).half(), torch.randn(len(weight), RANK).half()
        tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
        tensors[f"{name}.alpha"] = torch.tensor(alpha)
        expected[weight] = weight + 2 * (asked_alpha or alpha) / RANK * up.float() @ down.float()
    merge(networks, tmp_path / "lora.safetensors", tensors, alpha=asked_alpha)
    torch.testing.assert_close(list(expected), list(expected.values()))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("[]", "cannot be read"),
        ('{"lora_alpha": "x"}', "bad lora_alpha"),
        ('{"alpha_pattern": {"(": 1}}', "bad alpha_"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, problem):
    networks = {"transformer": torch.nn.Sequential(torch.nn.Linear(2, 2))}
    tensors = {"0.lora_A.weight": torch.ones(1, 2), "0.lora_B.weight": torch.ones(2, 1)}
    with pytest.raises(ServiceError, match=problem):
        merge(networks, tmp_path / "lora.safetensors", tensors, None, {"lora_adapter_metadata": settings})


def test_a_text_models_patch_difference_goes_to_an_image_models_first_channels(tmp_path):
    network = torch.nn.ModuleDict({"patch_embedding": torch.nn.Conv3d(36, 8, (1, 2, 2))})
    expected = network.patch_embedding.weight.detach().clone()
    expected[:, :16] += 2
    tensors = {"patch_embedding.diff": torch.ones(8, 16, 1, 2, 2)}
    merge({"transformer": network}, tmp_path / "lora.safetensors", tensors, None)
    assert torch.equal(network.patch_embedding.weight, expected)
