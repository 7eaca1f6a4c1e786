"""A LingBot-VA session's bytes, from the configuration alone."""

import math

import torch

from worldsvc.adapters.lingbot_va.config import TEXT_LENGTH, LingBotConfig
from worldsvc.sdk import MemoryPlan
from worldsvc.sdk.wan import WanVae

_FLOAT32 = 4


def plan_session(config: LingBotConfig, dtype: torch.dtype, prompt_tokens: int) -> MemoryPlan:
    """The weights are left out, because they are slow to count."""
    robot = config.robot
    transformer = config.transformer
    itemsize = dtype.itemsize
    camera_sizes = robot.camera_sizes.values()
    round_kv = robot.branches * itemsize * transformer.kv_elements(config.video_tokens + config.action_tokens)
    encoder_caches = itemsize * sum(WanVae.cache_elements(config.vae, *size)[0] for size in camera_sizes)
    items = {
        "kv_cache": config.cached_rounds * round_kv,
        "text_context": itemsize * transformer.text_elements(prompt_tokens, TEXT_LENGTH),
        "vae_encoder_caches": encoder_caches,
        "first_latent": _FLOAT32 * config.vae.z_dim * math.prod(config.latent_size),
        "last_actions": _FLOAT32 * config.action_tokens * robot.action_dim,
    }
    longest_prompt = itemsize * transformer.text_elements(TEXT_LENGTH, TEXT_LENGTH)
    encoding = itemsize * config.vae.activation_elements(robot.height, robot.width)
    denoising = robot.branches * (itemsize * transformer.activation_elements(config.video_tokens) + longest_prompt)
    # Until a step has ended, it keeps what it replaces: the predictions, the evicted round, the caches and the prompt.
    replaced = 2 * round_kv + encoder_caches + longest_prompt
    return MemoryPlan(
        weights={},
        items=items,
        session=sum(items.values()),
        on_request={},
        workspace=robot.branches * itemsize * 2 * config.cached_tokens * transformer.dim,
        units={"KV of one round": round_kv},
        note=f"kv_cache is {config.cached_rounds} rounds of video and actions.",
        working=replaced + longest_prompt + max(encoding, denoising),
    )
