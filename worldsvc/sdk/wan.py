"""Wan's transformer, VAE, encoders, samplers and files, for adapters. `docs/adding-a-model.md` explains them."""

from worldsvc.diffusion.encoders.clip import ClipConfig, ImageEncoder
from worldsvc.diffusion.encoders.text import PromptTokenizer, TextConfig, TextEncoder
from worldsvc.diffusion.native import WAN_1_3B, WAN_14B, ImageEncoderFile, TextEncoderFile, TransformerFile, VaeFile
from worldsvc.diffusion.sampling.batching import batched
from worldsvc.diffusion.sampling.few_step import ChunkConditions, FewStepSampler
from worldsvc.diffusion.sampling.renoising import Renoising
from worldsvc.diffusion.sampling.schedule import TRAINING_STEPS, shift_sigma
from worldsvc.diffusion.sampling.unipc import UniPC
from worldsvc.diffusion.transformer import rope
from worldsvc.diffusion.transformer.attention import Context, attend
from worldsvc.diffusion.transformer.block import Conditions, TimeEmbedding
from worldsvc.diffusion.transformer.model import PATCH, TransformerConfig, WanTransformer
from worldsvc.diffusion.vae import FRAMES_PER_LATENT, VaeConfig, WanVae
from worldsvc.diffusion.vae.config import WAN_21 as WAN_21_VAE
from worldsvc.diffusion.vae.config import WAN_22 as WAN_22_VAE
from worldsvc.diffusion.vae.size import VideoSize
from worldsvc.diffusion.vae.taehv import Taehv, TaehvConfig
from worldsvc.diffusion.vae.taehv_file import TaehvFile
from worldsvc.media.scaling import fit as fit_image
from worldsvc.media.scaling import resize_bicubic

__all__ = [
    "FRAMES_PER_LATENT",
    "PATCH",
    "TRAINING_STEPS",
    "WAN_1_3B",
    "WAN_14B",
    "WAN_21_VAE",
    "WAN_22_VAE",
    "ChunkConditions",
    "ClipConfig",
    "Conditions",
    "Context",
    "FewStepSampler",
    "ImageEncoder",
    "ImageEncoderFile",
    "PromptTokenizer",
    "Renoising",
    "Taehv",
    "TaehvConfig",
    "TaehvFile",
    "TextConfig",
    "TextEncoder",
    "TextEncoderFile",
    "TimeEmbedding",
    "TransformerConfig",
    "TransformerFile",
    "UniPC",
    "VaeConfig",
    "VaeFile",
    "VideoSize",
    "WanTransformer",
    "WanVae",
    "attend",
    "batched",
    "fit_image",
    "resize_bicubic",
    "rope",
    "shift_sigma",
]
