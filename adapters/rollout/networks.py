"""A stream's networks, and the memory and the operations that follow from their sizes."""

from dataclasses import dataclass

from torch import nn

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.rollout.options import RolloutOptions
from worldsvc.sdk import Workspace
from worldsvc.sdk.wan import PATCH, TransformerConfig, WanTransformer, WanVae


@dataclass(frozen=True)
class Sizes:
    """Counts of tensor elements, for video of one size. A frame is a latent frame."""

    latent: int
    frame_tokens: int
    frame_kv: int  # Of all layers.
    frame_layer_kv: int


class RolloutNetworks(nn.Module):
    def __init__(self, transformer: TransformerConfig, decoders: DecoderConfig, workspace: Workspace | None) -> None:
        super().__init__()
        self.decoders = decoders
        self.transformer = WanTransformer(transformer, workspace)
        self.vae = WanVae(decoders.vae)
        self.taehv = decoders.outline_taehv()

    def sizes(self, video_size: tuple[int, int]) -> Sizes:
        width, height = video_size
        vae = self.vae.config
        transformer = self.transformer.config
        latent_pixels = width * height // vae.spatial_scale**2
        tokens = latent_pixels // PATCH**2
        return Sizes(
            latent=vae.z_dim * latent_pixels,
            frame_tokens=tokens,
            frame_kv=transformer.kv_elements(tokens),
            frame_layer_kv=2 * transformer.dim * tokens,
        )

    def text_elements(self, prompt_tokens: int, text_length: int) -> int:
        """The most numbers in the context of a prompt of up to so many tokens."""
        config = self.transformer.config
        return max(config.text_elements(tokens, text_length) for tokens in (prompt_tokens - 1, prompt_tokens))

    def decoder_elements(self, options: RolloutOptions) -> dict[str, int]:
        """The most numbers in each item of a `DecoderState`. A chunk's decoding may be deferred."""
        return {
            "vae_decoder_cache": self.decoders.cache_elements(*options.size[::-1]),
            "decoder_latents": (self.decoders.most_kept_frames + options.chunk) * self.sizes(options.size).latent,
        }

    def chunk_flops(self, options: RolloutOptions, context_tokens: int, committed_frames: int) -> int:
        """The operations of a chunk with a full window: denoising it, decoding it, and committing so many frames."""
        frame_tokens = self.sizes(options.size).frame_tokens
        frames = len(options.timesteps) * options.chunk + committed_frames
        visible = options.window * frame_tokens + context_tokens
        decoding = self.decoders.frame_flops(*options.size[::-1])
        return self.transformer.config.pass_flops(frames * frame_tokens, visible) + options.chunk * decoding

    def working_elements(self, options: RolloutOptions) -> int:
        """The most numbers in a step's activations, and in the decoder's old cache, which stays until the step ends.

        The VAE's encoder runs whichever decoder a session has. It also has a cache, while it reads a start.
        """
        picture = options.size[::-1]
        encoding = WanVae.cache_elements(self.vae.config, *picture)[0] + self.vae.config.activation_elements(*picture)
        denoising = self.transformer.config.activation_elements(options.window * self.sizes(options.size).frame_tokens)
        stepping = self.decoders.cache_elements(*picture) + max(self.decoders.activation_elements(*picture), denoising)
        return max(encoding, stepping)
