"""What these adapters share in their descriptions and fingerprints."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from worldsvc.adapters.decoding.choice import DecoderChoice
from worldsvc.adapters.decoding.latents import latents_field
from worldsvc.adapters.rollout.options import SIZE_MULTIPLE, RolloutOptions
from worldsvc.sdk import CheckpointFile, Field, VideoOffer
from worldsvc.sdk.wan import FRAMES_PER_LATENT, WAN_21_VAE


def outputs(options: RolloutOptions) -> dict[str, Field]:
    picture = options.size[::-1]
    return {
        "frames": Field(kind="frames", shape=(*picture, 3), required=True),
        "latents": latents_field(WAN_21_VAE, options.chunk, *picture),
    }


def video_offer(options: RolloutOptions, decoders: DecoderChoice, **particulars: Any) -> VideoOffer:
    fixed = {"num_inference_steps": len(options.timesteps), "guidance_scale": 1.0, "flow_shift": options.shift}
    offer = VideoOffer(
        size=options.size,
        size_multiple=SIZE_MULTIPLE,
        frames=81,
        frame_step=FRAMES_PER_LATENT,
        fixed=fixed,
        **particulars,
    )
    return decoders.add_to(offer)


def fingerprint(
    files: Iterable[CheckpointFile], options: RolloutOptions, locations: set[str], *settings: BaseModel
) -> str:
    """The options in `locations` only say where files are. They are left out, so that sessions survive a move."""
    chosen = options.model_dump(exclude=locations, exclude_defaults=True)
    for each in settings:
        chosen |= each.model_dump(exclude_defaults=True)
    return f"{CheckpointFile.fingerprint(files)}/{json.dumps(chosen, sort_keys=True)}"
