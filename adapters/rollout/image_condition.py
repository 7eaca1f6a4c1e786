"""The extra input channels of an image-to-video stream: a mask, and the encoding of the image and of grey frames."""

import torch
from torch import Tensor

from worldsvc.adapters.rollout.networks import RolloutNetworks
from worldsvc.adapters.rollout.state import RolloutState
from worldsvc.sdk import Item, Slices
from worldsvc.sdk.wan import FRAMES_PER_LATENT, WanVae


class ConditionedState(RolloutState):
    condition: Item[Tensor] = Item()  # The image and the grey frames after it, encoded as far as has been needed.
    condition_encoder_cache: Item[tuple[Tensor, ...]] = Item(tuple)


class ImageCondition:
    """The image only conditions the stream. The first frame is generated like any other."""

    def __init__(self, networks: RolloutNetworks) -> None:
        self._networks = networks
        self._vae = networks.vae
        # It ends with the first frame whose receptive field holds only grey. Later frames would equal that one.
        self.frames = networks.vae.config.receptive_field // FRAMES_PER_LATENT + 2

    def session_elements(self, size: tuple[int, int]) -> dict[str, int]:
        return {
            "condition": self.frames * self._networks.sizes(size).latent,
            "condition_encoder_cache": WanVae.cache_elements(self._vae.config, *size[::-1])[0],
        }

    def begin(self, state: ConditionedState, image: Tensor) -> Slices[None]:
        """`image` is [1, 3, 1, H, W]."""
        state.condition, cache = yield from self._vae.encode(image)
        state.condition_encoder_cache = tuple(cache)

    def extend(self, state: ConditionedState, stop: int) -> Slices[None]:
        """Encode what `channels` needs for the frames before `stop`."""
        state.condition, state.condition_encoder_cache = yield from self._vae.extend_with_grey(
            state.condition, state.condition_encoder_cache, stop, self.frames
        )

    def channels(self, state: ConditionedState, start: int, stop: int) -> Tensor:
        frames = state.condition.split(1, dim=2)
        encoded = torch.cat([frames[min(index, len(frames) - 1)] for index in range(start, stop)], dim=2)
        return WanVae.with_image_mask(encoded, starts_with_image=start == 0)
