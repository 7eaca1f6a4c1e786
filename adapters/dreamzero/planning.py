"""A DreamZero session's bytes and operations, from the configuration alone."""

import math

import torch

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.dreamzero.config import BLOCK, DreamZeroConfig
from worldsvc.adapters.dreamzero.history import ReferenceHistory, StreamingHistory
from worldsvc.sdk import MemoryPlan
from worldsvc.sdk.wan import FRAMES_PER_LATENT, ImageEncoder, WanVae


def plan_session(
    config: DreamZeroConfig,
    decoders: DecoderConfig,
    streaming: bool,
    dtype: torch.dtype,
    prompt_tokens: int,
    finalized: bool = True,
) -> MemoryPlan:
    """The weights are left out, because they are slow to count.

    With `finalized`, the sizes are those after `finalize`, which encodes the condition one call ahead.
    """
    encoded_ahead = 2 * BLOCK if finalized else BLOCK
    transformer = config.transformer
    itemsize = dtype.itemsize
    frame_tokens = config.dit.frame_seqlen
    robot_tokens = config.head.action_horizon + 1  # The actions and the state.
    encoder_cache = itemsize * WanVae.cache_elements(config.vae, *config.video_size)[0]
    decoder_cache = itemsize * decoders.cache_elements(*config.video_size)
    latent = itemsize * config.vae.z_dim * math.prod(config.latent_size)
    buffered = (StreamingHistory if streaming else ReferenceHistory).buffered

    constant = {
        "text_context": itemsize * transformer.text_elements(prompt_tokens, config.text_length),
        "image_context": itemsize * transformer.kv_elements(ImageEncoder.TOKENS),
        "camera_frames": len(config.robot.cameras) * buffered * 3 * math.prod(config.robot.view_size),
    }
    if streaming:
        constant["vae_encoder_cache"] = encoder_cache
        constant["vae_encoder_ring"] = BLOCK * latent
        constant["pending_frames"] = (FRAMES_PER_LATENT - 1) * 3 * math.prod(config.canvas_size)
    after_each_call = [
        {
            "kv_cache": 2 * itemsize * transformer.kv_elements(position * frame_tokens),
            "condition": latent * min(position + encoded_ahead, config.condition_frames),
            "condition_encoder_cache": encoder_cache if position + encoded_ahead < config.condition_frames else 0,
            **constant,
        }
        for position in range(1, config.window, BLOCK)
    ]
    peaks = {name: max(held[name] for held in after_each_call) for name in after_each_call[0]}

    # A call keeps the VAE's old caches until it has ended.
    old_caches = encoder_cache + decoder_cache + constant.get("vae_encoder_cache", 0)
    longest_prompt = itemsize * transformer.text_elements(config.text_length, config.text_length)
    negative_prompt = longest_prompt
    vae_activations = itemsize * config.vae.activation_elements(*config.video_size)
    activations = itemsize * transformer.activation_elements(BLOCK * frame_tokens + robot_tokens)
    one_branch = activations + longest_prompt  # Its prompt is copied for padding.
    visible_tokens = config.window * frame_tokens + robot_tokens
    return MemoryPlan(
        weights={},
        items={name: peak for name, peak in peaks.items() if peak},
        session=max(sum(held.values()) for held in after_each_call),
        on_request={"vae_decoder_cache": decoder_cache, "decoder_latents": config.window * latent},
        workspace=4 * itemsize * visible_tokens * transformer.dim,  # Keys and values, of both branches.
        units={"KV of one frame, one prompt": itemsize * transformer.kv_elements(frame_tokens)},
        working=old_caches + negative_prompt + max(vae_activations, 2 * one_branch),
    )


def call_flops(config: DreamZeroConfig, passes: int) -> int:
    """The operations of a window's last call, which gives no frames."""
    transformer = config.transformer
    video_tokens = BLOCK * config.dit.frame_seqlen
    robot_tokens = config.head.action_horizon + 1
    contexts = config.text_length + ImageEncoder.TOKENS
    visible = config.window * config.dit.frame_seqlen + robot_tokens + contexts
    committing = 2 * transformer.pass_flops(video_tokens, visible - video_tokens)
    # Each pass runs for both prompts, except the last.
    denoising = (2 * passes - 1) * transformer.pass_flops(video_tokens + robot_tokens, visible)
    encoding, _ = WanVae.frame_flops(config.vae, *config.video_size)
    return BLOCK * encoding + committing + denoising
