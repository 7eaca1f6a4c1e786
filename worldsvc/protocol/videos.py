"""One-shot video: what a model offers, what a client asks, and the complete request that a model is given."""

import math
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.protocol.messages import MAX_TEXT_CHARACTERS
from worldsvc.protocol.one_shot import MAX_OUTPUTS, MAX_SIDE, Offer, PictureParameters, Request, Scale
from worldsvc.protocol.poses import read_intrinsics, read_path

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
    "decoder",
)

_Path = list[list[list[float]]]


class VideoOffer(Offer, frozen=True):
    """A model's defaults, and what it can do."""

    size: tuple[int, int]  # Width first.
    size_multiple: int | None = None  # None: it makes only that size.
    frames: int
    frame_step: int = 1  # It makes 1 + n * frame_step frames.
    image: Literal["required", "optional", "unsupported"]
    reads_prompt: bool = True
    # How the server scales a start image that has more pixels than the video. None gives it to the model as it is.
    prescale: Literal["lanczos", "bilinear", "stretch", "stretch_bilinear"] | None = None
    follows_image: bool = False  # Without a size, a video has its start image's shape, and the area of `size`.
    path_chunk: int | None = None  # It follows a camera's `poses`, in whole chunks of so many latent frames.


class VideoParameters(PictureParameters):
    """What is not set takes the model's default."""

    seconds: float | None = Field(None, gt=0, le=1e6)
    num_frames: int | None = Field(None, ge=1, le=MAX_FRAMES, description="Overrides `seconds`.")
    fps: float | None = Field(None, ge=0.1, le=240)
    guidance_scale_2: Scale | None = Field(
        None, description="For the second expert. Default: a given `guidance_scale`."
    )
    flow_shift: float | None = Field(None, ge=0.01, le=100)
    boundary_ratio: float | None = Field(None, ge=0, le=1, description="Where the second expert takes over.")
    enable_teacache: bool = Field(False, description=f"Makes {TEACACHE_THRESHOLD} the default `cache_threshold`.")
    controls: str | None = Field(
        None,
        max_length=MAX_TEXT_CHARACTERS,
        description="For games: each chunk's keys and axes, as in `forward, forward yaw=0.1`. The last is held.",
    )
    poses: Annotated[_Path, BeforeValidator(read_path)] | None = Field(
        None, description="A camera's path: a 4x4 camera-to-world matrix for each frame, as JSON or a .npy file."
    )
    intrinsics: Annotated[list[float], BeforeValidator(read_intrinsics)] | None = Field(
        None, description="That camera's fx, fy, cx and cy, in the pixels of an 832x480 picture."
    )
    decoder: Literal["wan", "taehv"] | None = Field(None, description="If the server has both. taehv is lossy.")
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
    poses: _Path | None = None  # Spread evenly over the frames, which may be fewer.
    intrinsics: list[float] | None = None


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
    width, height = parameters.chosen_size(
        model, _default_size(parameters, offer, image_size), offer.size_multiple, adjustments
    )
    if image_size is not None and image_size != (width, height):
        adjustments.append(f"the start image was scaled from {image_size[0]}x{image_size[1]} to {width}x{height}")
    _check_camera(parameters, model, offer)
    if parameters.poses is None:
        frames, poses = _frames(parameters, offer, fps, adjustments), None
    else:
        frames, poses = _frames_along(parameters.poses, parameters, offer, fps, adjustments)
    sampling = parameters.chosen_sampling(SAMPLING, model, offer)
    # A given `guidance_scale` applies to both experts.
    if parameters.guidance_scale is not None and "guidance_scale_2" in sampling:
        sampling["guidance_scale_2"] = parameters.guidance_scale_2
    return VideoRequest(
        model=model,
        prompt=parameters.prompt,
        width=width,
        height=height,
        frames=frames,
        fps=fps,
        seed=parameters.chosen_seed(),
        outputs=parameters.num_outputs_per_prompt,
        sampling=sampling,
        output_format=parameters.output_format,
        output_type=parameters.output_type,
        poses=poses,
        intrinsics=parameters.intrinsics,
        adjustments=adjustments,
    )


def _default_size(
    parameters: VideoParameters, offer: VideoOffer, image_size: tuple[int, int] | None
) -> tuple[int, int]:
    step = offer.size_multiple
    if parameters.is_sized or image_size is None or step is None or not offer.follows_image:
        return offer.size
    scale = math.sqrt(math.prod(offer.size) / math.prod(image_size))
    width, height = (min(max(round(side * scale) // step, 1) * step, MAX_SIDE) for side in image_size)
    return width, height


def _check_camera(parameters: VideoParameters, model: str, offer: VideoOffer) -> None:
    for name in ("poses", "intrinsics"):
        if getattr(parameters, name) is not None and offer.path_chunk is None:
            raise ServiceError(Code.UNSUPPORTED, f"{name}: {model} does not follow a camera", name)
    if parameters.poses is not None and parameters.controls:
        raise bad_input("poses", "give either poses or controls")


def _frames_along(
    path: _Path, parameters: VideoParameters, offer: VideoOffer, fps: float, adjustments: list[str]
) -> tuple[int, _Path]:
    """The video's frames, and the part of the path that it follows. Without a length, that is all of the path."""
    assert offer.path_chunk is not None
    step = offer.frame_step
    has_length = parameters.num_frames is not None or parameters.seconds is not None
    wanted = _wanted_frames(parameters, offer, fps) if has_length else len(path)
    if wanted > MAX_FRAMES:
        raise bad_input("poses", f"a video has at most {MAX_FRAMES} frames, and these are {wanted}; give num_frames")
    steps = (min(wanted, len(path)) - 1) // step
    whole_chunks = (1 + steps) // offer.path_chunk
    if not whole_chunks:
        shortest = 1 + step * (offer.path_chunk - 1)
        name = "poses" if len(path) < shortest else "num_frames"
        raise bad_input(name, f"the shortest video along a path has {shortest} frames, and a pose for each")
    frames = 1 + step * (whole_chunks * offer.path_chunk - 1)
    followed = path[: 1 + step * steps]
    if frames != wanted or len(followed) != len(path):
        used = f"{len(followed)} of the {len(path)} poses"
        adjustments.append(f"{frames} frames follow {used}: the model makes whole chunks of {step * offer.path_chunk}")
    return frames, followed


def _wanted_frames(parameters: VideoParameters, offer: VideoOffer, fps: float) -> int:
    wanted = parameters.num_frames or (
        offer.frames if parameters.seconds is None else max(round(parameters.seconds * fps), 1)
    )
    if wanted > MAX_FRAMES:
        raise bad_input("seconds", f"that is {wanted} frames at {fps:g} a second, and the limit is {MAX_FRAMES}")
    return wanted


def _frames(parameters: VideoParameters, offer: VideoOffer, fps: float, adjustments: list[str]) -> int:
    wanted = _wanted_frames(parameters, offer, fps)
    step = offer.frame_step
    frames = wanted if step == 1 else wanted // step * step + 1  # As diffusers rounds.
    if frames != wanted:
        adjustments.append(f"{wanted} frames became {frames}: the model makes {step}k+1")
    return frames
