"""Wan's text path: cleaning, tokenising and umT5."""

import copy
import html
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import ftfy
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from worldsvc.diffusion.transfers import to_device
from worldsvc.diffusion.weights.loading import renamed
from worldsvc.protocol.errors import StartupError

if TYPE_CHECKING:  # transformers takes seconds to import, so it waits until an encoder is built.
    from transformers import T5Config, UMT5Config

_CACHED_PROMPTS = 256
_NATIVE_NAMES = {
    r"^umt5\.shared": "token_embedding",
    r"^umt5\.encoder\.final_layer_norm": "norm",
    r"^umt5\.encoder\.block": "blocks",
    r"layer\.0\.layer_norm": "norm1",
    r"layer\.1\.layer_norm": "norm2",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn.gate.0",
    r"layer\.1\.DenseReluDense\.wi_1": "ffn.fc1",
    r"layer\.1\.DenseReluDense\.wo": "ffn.fc2",
}


@dataclass(frozen=True)
class TextConfig:
    """The defaults are umT5-XXL's."""

    vocab: int = 256384
    dim: int = 4096
    dim_attn: int = 4096
    dim_ffn: int = 10240
    num_heads: int = 64
    num_layers: int = 24
    num_buckets: int = 32

    def for_transformers(self) -> "UMT5Config":
        from transformers import UMT5Config

        return UMT5Config(
            vocab_size=self.vocab,
            d_model=self.dim,
            d_kv=self.dim_attn // self.num_heads,
            d_ff=self.dim_ffn,
            num_heads=self.num_heads,
            num_layers=self.num_layers,
            relative_attention_num_buckets=self.num_buckets,
            dropout_rate=0.0,
        )


class TextEncoder(nn.Module):
    """umT5 or T5."""

    # What transformers' files may hold besides: a second copy of the token table, T5's decoder, and the tokenizer.
    UNREAD_NAMES = ("shared.weight", "decoder.*", "lm_head.weight", "spiece_model")

    def __init__(self, config: "TextConfig | UMT5Config | T5Config") -> None:
        from transformers import T5Config, T5EncoderModel, UMT5EncoderModel

        super().__init__()
        sizes = config.for_transformers() if isinstance(config, TextConfig) else copy.copy(config)
        # Fused attention would need a new plan from cuDNN for each length of prompt, and saves nothing at 512 tokens.
        sizes._attn_implementation = "eager"
        self.umt5 = T5EncoderModel(sizes) if isinstance(sizes, T5Config) else UMT5EncoderModel(sizes)

    def float32_parameters(self, dtype: torch.dtype) -> list[nn.Parameter]:
        """The feed-forward layers' outputs overflow float16."""
        outputs = [parameter for name, parameter in self.named_parameters() if name.endswith(".wo.weight")]
        return outputs if dtype == torch.float16 else []

    def forward(self, ids: tuple[int, ...]) -> Tensor:
        """Embeddings [1, tokens, dim] of token ids. Padding would be masked, so none is added."""
        rows: Tensor = self.umt5(to_device(torch.tensor([ids]), self.umt5.device)).last_hidden_state
        return rows

    @staticmethod
    def native_name(name: str) -> str:
        """A parameter's name in Wan's own files."""
        return renamed(name, _NATIVE_NAMES)

    @staticmethod
    def transformers_name(name: str, stored: Collection[str]) -> str:
        """A parameter's name in transformers' files. They may hold the token table under either of two names."""
        name = name.removeprefix("umt5.")
        if name not in ("shared.weight", "encoder.embed_tokens.weight"):
            return name
        return "encoder.embed_tokens.weight" if "encoder.embed_tokens.weight" in stored else "shared.weight"


class PromptTokenizer:
    """Reads a `tokenizer.json`, and cuts prompts to `length` tokens."""

    def __init__(self, file: Path, length: int) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # The library raises nothing more specific.
            raise StartupError(f"cannot read the tokenizer {file}: {error}") from error
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(length)
        # A step tokenizes its prompt twice: to reserve memory, and to run.
        self._ids = lru_cache(_CACHED_PROMPTS)(self._tokenize)

    def __call__(self, text: str) -> tuple[int, ...]:
        """The ids of the cleaned text, with the end token and without padding."""
        return self._ids(text)

    def _tokenize(self, text: str) -> tuple[int, ...]:
        cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
        return tuple(self._tokenizer.encode(cleaned).ids)
