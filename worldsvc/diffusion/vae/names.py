"""The names that Wan's own files and diffusers' give the VAE's parameters."""

import re

from worldsvc.diffusion.vae.config import VaeConfig

_STAGE = re.compile(r"(encoder|decoder)\.stages\.(\d+)\.(?:units\.(\d+)|resample)\.")
_NATIVE_LEAVES = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
    "conv": "resample.1",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "quant_conv": "conv1",
    "post_quant_conv": "conv2",
}


def native_name(name: str, config: VaeConfig) -> str:
    def place(match: re.Match[str]) -> str:
        half, stage = match[1], int(match[2])
        layers, units = ("downsamples", 0) if half == "encoder" else ("upsamples", 1)
        units += config.num_res_blocks
        index = units if match[3] is None else int(match[3])
        if config.is_residual:
            return f"{half}.{layers}.{stage}.{layers}.{index}."
        return f"{half}.{layers}.{stage * (units + 1) + index}."

    *path, layer, kind = name.split(".")
    return _STAGE.sub(place, ".".join([*path, _NATIVE_LEAVES.get(layer, layer), kind]))


def diffusers_name(name: str, config: VaeConfig) -> str:
    def place(match: re.Match[str]) -> str:
        half, stage, unit = match[1], int(match[2]), match[3]
        if half == "decoder":
            resampler = "upsampler" if config.is_residual else "upsamplers.0"
            return f"decoder.up_blocks.{stage}.{resampler if unit is None else f'resnets.{unit}'}."
        if config.is_residual:
            return f"encoder.down_blocks.{stage}.{'downsampler' if unit is None else f'resnets.{unit}'}."
        units = config.num_res_blocks
        return f"encoder.down_blocks.{stage * (units + 1) + (units if unit is None else int(unit))}."

    name = _STAGE.sub(place, name).replace(".conv.", ".resample.1.")
    for index, layer in enumerate(("resnets.0", "attentions.0", "resnets.1")):
        name = name.replace(f".middle.{index}.", f".mid_block.{layer}.")
    return name
