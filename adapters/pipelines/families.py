"""The pipeline classes that are served, and what each can do. Defaults are those of the classes."""

from dataclasses import dataclass
from typing import Any

from worldsvc.sdk import Repository


@dataclass(frozen=True)
class Family:
    task: str  # image, video or audio
    sampling: dict[str, Any]  # A parameter that is None is not passed.
    lora_loader: str | None  # The name of diffusers' LoRA mixin.
    generates: bool = True  # False if it needs an image.
    max_images: int = 0  # How many images an edit may take.
    min_side: int = 1
    needs: tuple[str, str] | None = None  # A module that it imports, and the extra of worldsvc that installs it.


def _sampling(steps: int, guidance: float | None = None, **others: Any) -> dict[str, Any]:
    return {"num_inference_steps": steps, **({} if guidance is None else {"guidance_scale": guidance}), **others}


_QWEN = _sampling(50, true_cfg_scale=4.0, negative_prompt=None)
_QWEN_LORA = "QwenImageLoraLoaderMixin"
_TRUE_CFG: dict[str, Any] = {"true_cfg_scale": 1.0, "negative_prompt": None}
_WAN = _sampling(50, 5.0, negative_prompt=None)
_VISION = "torchvision", "vision"

FAMILIES = {
    "QwenImagePipeline": Family("image", _QWEN, _QWEN_LORA),
    "QwenImageEditPipeline": Family("image", _QWEN, _QWEN_LORA, generates=False, max_images=1, needs=_VISION),
    "QwenImageEditPlusPipeline": Family("image", _QWEN, _QWEN_LORA, generates=False, max_images=4, needs=_VISION),
    "QwenImageLayeredPipeline": Family(
        "image", _QWEN | {"layers": 4, "resolution": 640}, _QWEN_LORA, generates=False, max_images=1, needs=_VISION
    ),
    "FluxPipeline": Family("image", _sampling(28, 3.5, **_TRUE_CFG), "FluxLoraLoaderMixin"),
    "Flux2Pipeline": Family(
        "image", _sampling(50, 4.0), "Flux2LoraLoaderMixin", max_images=10, min_side=64, needs=_VISION
    ),
    "Flux2KleinPipeline": Family("image", _sampling(50, 4.0), "Flux2LoraLoaderMixin", max_images=4, min_side=64),
    "ZImagePipeline": Family("image", _sampling(50, 5.0, negative_prompt=None), "ZImageLoraLoaderMixin"),
    "HunyuanVideoPipeline": Family("video", _sampling(50, 6.0, **_TRUE_CFG), "HunyuanVideoLoraLoaderMixin"),
    # Only for a Wan that is built otherwise than our own core.
    "WanPipeline": Family("video", _WAN, "WanLoraLoaderMixin"),
    "WanImageToVideoPipeline": Family("video", _WAN, "WanLoraLoaderMixin", generates=False),
    "StableAudioPipeline": Family(
        "audio", _sampling(100, 7.0, negative_prompt=None), None, needs=("torchsde", "audio")
    ),
}


def distilled_defaults(repository: Repository, index: dict[str, Any]) -> dict[str, Any]:
    """Distilled releases use the classes of their teachers. Two of them can be recognised only by their names."""
    kind = index["_class_name"]
    name = repository.name.casefold()
    if index.get("is_distilled"):
        return _sampling(4, 1.0)
    if kind == "FluxPipeline" and not repository.settings("transformer/config.json").get("guidance_embeds"):
        return _sampling(4, 0.0)
    if kind == "ZImagePipeline" and "turbo" in name:
        return _sampling(8, 0.0)
    return _sampling(6) if "fasthunyuan" in name else {}
