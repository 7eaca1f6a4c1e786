"""One-shot video: what a model offers, what a client asks, and the complete request that a model is given."""

from typing import Literal

from pydantic import AliasChoices, Field

from worldsvc.protocol.errors import bad_input
from worldsvc.protocol.messages import MAX_TEXT_CHARACTERS
from worldsvc.protocol.one_shot import MAX_OUTPUTS, Offer, PictureParameters, Request, Scale

MAX_FRAMES = 4097
TEACACHE_THRESHOLD = 0.2
SAMPLING = (
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "guidance_scale_2",
    "true_cfg_scale",
    "flow_shift",
    "boundary_ratio",
    "cache_threshold",
    "controls",
)


class VideoOffer(Offer, frozen=True):
    """A model's defaults, and what it can do."""

    size: tuple[int, int]  # Width first.
    size_multiple: int | None = None  # None: it makes only that size.
    frames: int
    frame_step: int = 1  # It makes 1 + n * frame_step frames.
    image: Literal["required", "optional", "unsupported"]
    reads_prompt: bool = True
    # How the server scales a start image that has more pixels than the video. None gives it to the model as it is.
    prescale: Literal["lanczos", "bilinear", "stretch"] | None = None


class VideoParameters(PictureParameters):
    """What is not set takes the model's default."""

    seconds: float | None = Field(None, gt=0, le=1e6)
    num_frames: int | None = Field(None, ge=1, le=MAX_FRAMES, description="Overrides `seconds`.")
    fps: float | None = Field(None, ge=0.1, le=240)
    guidance_scale_2: Scale | None = Field(None, description="For the second expert. Default: `guidance_scale`.")
    flow_shift: float | None = Field(None, ge=0.01, le=100)
    boundary_ratio: float | None = Field(None, ge=0, le=1, description="Where the second expert takes over.")
    enable_teacache: bool = Field(False, description=f"Makes {TEACACHE_THRESHOLD} the default `cache_threshold`.")
    controls: str | None = Field(
        None,
        max_length=MAX_TEXT_CHARACTERS,
        description="For games: each chunk's keys and axes, as in `forward, forward yaw=0.1`. The last is held.",
    )
    num_outputs_per_prompt: int = Field(
        1, ge=1, le=MAX_OUTPUTS, validation_alias=AliasChoices("num_outputs_per_prompt", "n")
    )
    output_format: Literal["mp4", "npy"] = Field("mp4", description="npy is lossless: [T, H, W, 3].")
    output_type: Literal["uint8", "float"] = Field("uint8", description="float is float32 in [0, 1], and needs npy.")


class VideoRequest(Request, frozen=True):
    kind: Literal["video"] = "video"
    width: int
    height: int
    frames: int
    fps: float
    output_type: str


def resolve(
    parameters: VideoParameters, model: str, offer: VideoOffer, fps: float, image_size: tuple[int, int] | None
) -> VideoRequest:
    """Fill in defaults, and refuse what the model cannot do. `image_size` is the start image's, width first."""
    if offer.reads_prompt:
        parameters.require_prompt()
    if parameters.enable_teacache and parameters.cache_threshold is None:
        if "cache_threshold" not in offer.sampling:
            raise bad_input("enable_teacache", f"{model} has no step cache")
        parameters = parameters.model_copy(update={"cache_threshold": TEACACHE_THRESHOLD})
    if parameters.output_type == "float" and parameters.output_format != "npy":
        raise bad_input("output_type", "float frames can only be written as npy")
    adjustments: list[str] = []
    if not offer.reads_prompt and parameters.prompt.strip():
        adjustments.append(f"the prompt was not used: {model} reads no text")
    fps = parameters.fps or fps
    width, height = parameters.chosen_size(model, offer.size, offer.size_multiple, adjustments)
    if image_size is not None and image_size != (width, height):
        adjustments.append(f"the start image was scaled from {image_size[0]}x{image_size[1]} to {width}x{height}")
    return VideoRequest(
        model=model,
        prompt=parameters.prompt,
        width=width,
        height=height,
        frames=_frames(parameters, offer, fps, adjustments),
        fps=fps,
        seed=parameters.chosen_seed(),
        outputs=parameters.num_outputs_per_prompt,
        sampling=parameters.chosen_sampling(SAMPLING, model, offer),
        output_format=parameters.output_format,
        output_type=parameters.output_type,
        adjustments=adjustments,
    )


def _frames(parameters: VideoParameters, offer: VideoOffer, fps: float, adjustments: list[str]) -> int:
    wanted = parameters.num_frames or (
        offer.frames if parameters.seconds is None else max(round(parameters.seconds * fps), 1)
    )
    if wanted > MAX_FRAMES:
        raise bad_input("seconds", f"that is {wanted} frames at {fps:g} a second, and the limit is {MAX_FRAMES}")
    step = offer.frame_step
    frames = wanted if step == 1 else wanted // step * step + 1  # As diffusers rounds.
    if frames != wanted:
        adjustments.append(f"{wanted} frames became {frames}: the model makes {step}k+1")
    return frames
