"""The defaults of Wan's releases, from `wan/configs` and `generate.py` in the authors' repositories."""

import re
from dataclasses import dataclass

from worldsvc.sdk.wan import WAN_1_3B, WAN_14B, TransformerConfig

_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"  # noqa: RUF001
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，"  # noqa: RUF001
    "形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"  # noqa: RUF001
)
_SHIFT_OF_720P = 5.0
_SHIFT_IN_DIFFUSERS = 3.0  # Saved in diffusers' folders of the T2V and A14B releases; the authors use 5 or 12.


@dataclass(frozen=True)
class Release:
    size: tuple[int, int] = (832, 480)
    frames: int = 81
    steps: int = 50
    guidance: float = 5.0
    guidance_2: float | None = None
    shift: float | None = None  # None: the checkpoint's.
    negative_prompt: str = _NEGATIVE_PROMPT

    def choose_shift(self, saved: float | None) -> float | None:
        """A shift that someone has chosen for a fine-tune is kept."""
        return self.shift if self.shift and saved == _SHIFT_IN_DIFFUSERS else saved


_NO_RELEASE = Release(negative_prompt="")  # The defaults of diffusers' pipelines.
_RELEASES = {
    "t2v13b": Release(shift=5.0),
    "t2v14b": Release(shift=5.0),
    "i2v14b480p": Release(steps=40, shift=3.0),
    "i2v14b720p": Release(size=(1280, 720), steps=40, shift=5.0),
    "ti2v5b": Release(size=(1280, 704), frames=121, shift=5.0),
    "t2va14b": Release(steps=40, guidance=4.0, guidance_2=3.0, shift=12.0),
    "i2va14b": Release(steps=40, guidance=3.5, guidance_2=3.5, shift=5.0),
}


def recognise_release(
    names: list[str], experts: list[TransformerConfig], image: str | None, shift: float | None
) -> Release:
    """A checkpoint is a release, or a fine-tune of it, if it is of that kind and has its name or its sizes."""
    spelled = re.sub(r"[^a-z0-9 ]", "", " ".join(names).casefold())
    candidates = _releases_of_its_kind(len(experts), image, is_720p="720p" in spelled or shift == _SHIFT_OF_720P)
    by_name = [release for release in candidates if release in spelled]
    by_sizes = [release for release in candidates if _sizes_of(release) == (experts[0].dim, experts[0].num_layers)]
    return next((_RELEASES[release] for release in by_name + by_sizes), _NO_RELEASE)


def _releases_of_its_kind(experts: int, image: str | None, is_720p: bool) -> list[str]:
    if experts == 2:
        return ["i2va14b" if image else "t2va14b"]
    if image == "first_frame":
        return ["ti2v5b"]
    if image == "channels":
        return ["i2v14b720p", "i2v14b480p"] if is_720p else ["i2v14b480p"]
    return ["t2v14b", "t2v13b"]


def _sizes_of(release: str) -> tuple[int, int]:
    """The transformer's width and layers."""
    smaller = {"ti2v5b": (3072, 30), "t2v13b": (WAN_1_3B.dim, WAN_1_3B.num_layers)}
    return smaller.get(release, (WAN_14B.dim, WAN_14B.num_layers))
