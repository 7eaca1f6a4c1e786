"""The built-in model's vocabulary, and prompts to train on."""

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from worldsvc.adapters.tabletop.prompts import WORDINGS
from worldsvc.adapters.tabletop.world import COLOURS

_FILLERS = sorted({word for wording in WORDINGS for word in wording.format("").split()} | {"push", "please", "."})
VOCABULARY = ("<pad>", "</s>", "<unk>", *COLOURS, *_FILLERS)


def build_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def draw_prompt(rng: np.random.Generator, colour: str) -> str:
    """One of the environment's wordings, or the colour among random words, so that people's own wordings work."""
    if colour and rng.random() < 0.4:
        return str(rng.choice(WORDINGS)).format(colour)
    count = min(int(rng.exponential(6)), 30)
    words = [str(rng.choice(_FILLERS)) if rng.random() < 0.5 else "unknown" for _ in range(count)]
    words.insert(int(rng.integers(count + 1)), colour)
    return " ".join(words)
