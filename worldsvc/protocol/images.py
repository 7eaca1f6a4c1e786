"""One-shot images and edits: what a model offers, what a client asks, and the request that a model is given."""

from collections.abc import Sequence
from typing import Literal

from pydantic import AliasChoices, Field

from worldsvc.protocol.errors import bad_input
from worldsvc.protocol.one_shot import MAX_OUTPUTS, Offer, PictureParameters, Request

MAX_ASPECT = 8
SAMPLING = (
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "cache_threshold",
    "layers",
    "resolution",
)


class ImageOffer(Offer, frozen=True):
    size: tuple[int, int] = (1024, 1024)  # Width first. An edit's default follows its images.
    size_multiple: int = 16
    generates: bool = True  # From text alone.
    max_images: int = 0  # How many images an edit may be given.
    min_side: int = 1  # The shortest side that such an image may have.


class ImageParameters(PictureParameters):
    """What is not set takes the model's default."""

    n: int = Field(1, ge=1, le=MAX_OUTPUTS, validation_alias=AliasChoices("n", "num_outputs_per_prompt"))
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(
        100, ge=0, le=100, description="The quality of JPEG and WebP. WebP at 100 is exact."
    )
    layers: int | None = Field(None, ge=1, le=16, description="How many an image is taken apart into.")
    resolution: int | None = Field(None, description="Of those layers: 640 or 1024.")
    # OpenAI's clients send these. Only the values that ask for nothing can be honoured.
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto"] | None = None
    stream: bool = False
    user: str | None = Field(None, max_length=256)


class ImageRequest(Request, frozen=True):
    kind: Literal["image"]
    size: tuple[int, int] | None  # None follows the given images.
    quality: int

    @property
    def files(self) -> int:
        return self.outputs * int(self.sampling.get("layers", 1))


def resolve(
    parameters: ImageParameters, model: str, offer: ImageOffer, sizes: Sequence[tuple[int, int]]
) -> ImageRequest:
    """Fill in defaults, and refuse what the model cannot do. `sizes` are the given images'."""
    sampling = parameters.chosen_sampling(SAMPLING, model, offer)
    adjustments: list[str] = []
    parameters = parameters.model_copy(update={"size": None}) if parameters.size == "auto" else parameters
    if parameters.stream:
        raise bad_input("stream", "partial images are not supported")
    if "layers" in sampling:
        _check_layers(parameters, sampling["resolution"])
    else:
        parameters.require_prompt()
    for width, height in sizes:
        if min(width, height) < max(offer.min_side, max(width, height) / MAX_ASPECT):
            limits = f"sides of at least {offer.min_side}, and at most {MAX_ASPECT} to 1"
            raise bad_input("image", f"{model} takes {limits}; got {width}x{height}")
    return ImageRequest(
        kind="image",
        model=model,
        prompt=parameters.prompt,
        size=parameters.chosen_size(model, offer.size, offer.size_multiple, adjustments)
        if parameters.is_sized or not sizes
        else None,
        seed=parameters.chosen_seed(),
        outputs=parameters.n,
        sampling=sampling,
        output_format=parameters.output_format,
        quality=parameters.output_compression,
        adjustments=adjustments,
    )


def _check_layers(parameters: ImageParameters, resolution: int) -> None:
    if parameters.is_sized:
        raise bad_input("size", "layers keep their image's shape; set `resolution`")
    if resolution not in (640, 1024):
        raise bad_input("resolution", "expected 640 or 1024")
    if parameters.output_format == "jpeg":
        raise bad_input("output_format", "layers are transparent, which JPEG cannot be")
    if parameters.n > 1:
        raise bad_input("n", "an image is taken apart once; set `layers`")
