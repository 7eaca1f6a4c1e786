"""The robot that a checkpoint was trained for, read from its `experiment_cfg/`."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, PositiveInt, RootModel

from worldsvc.adapters.dreamzero import prompts
from worldsvc.adapters.dreamzero.channels import STATISTICS, Channel, Normalisation
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.sdk import Repository, StartupError, parse_config

log = logging.getLogger(__name__)

CONF = "experiment_cfg/conf.yaml"
METADATA = "experiment_cfg/metadata.json"

_DROID = "oxe_droid"
# The configurations count DROID's exterior cameras from 1, and the authors' clients from 0.
_DROID_CAMERAS = {
    "video.exterior_image_1_left": "observation/exterior_image_0_left",
    "video.exterior_image_2_left": "observation/exterior_image_1_left",
    "video.wrist_image_left": "observation/wrist_image_left",
}
_READ_TRANSFORMS = ("VideoCrop", "VideoResize", "ConcatTransform", "DreamTransform", "StateActionTransform")
_REFUSED_TRANSFORMS = ("PerHorizonActionTransform", "StateActionSinCosTransform")
_TRANSFORMS_WITHOUT_EFFECT = (
    *("VideoToTensor", "VideoToNumpy", "StateActionToTensor", "StateActionPerturbation", "StateActionDropout"),
    *("VideoColorJitter", "VideoRandomGrayscale", "VideoGrayscale", "VideoRandomPosterize", "VideoRandomErasing"),
    *("VideoRandomRotation", "VideoHorizontalFlip", "VideoFocusRect"),
)


class _Transforms(BaseModel):
    """The settings of one robot's transforms, merged."""

    scale: float = Field(1, gt=0, le=1)
    height: PositiveInt
    width: PositiveInt
    video_concat_order: list[str] = Field(min_length=1)
    state_concat_order: list[str] = Field(min_length=1)
    action_concat_order: list[str] = Field(min_length=1)
    normalization_modes: dict[str, Normalisation]
    max_length: PositiveInt = 512
    embodiment_tag_mapping: dict[str, int] = {}
    default_instruction: str = ""
    always_use_default_instruction: bool = False
    formalize_language: bool = False


class _Relativity(BaseModel):
    """From the top level of conf.yaml."""

    relative_action: bool = False
    relative_action_keys: list[str] | None = None
    relative_action_per_horizon: Literal[False] | None = None


class _Camera(BaseModel):
    resolution: tuple[PositiveInt, PositiveInt]  # Width first.
    fps: PositiveFloat = 15


class _Modality(BaseModel):
    shape: tuple[PositiveInt]


class _Statistic(RootModel[tuple[FiniteFloat, ...]]):
    pass


@dataclass(frozen=True)
class Embodiment:
    tag: str
    has_droid_keys: bool  # Those of the authors' server. Any other robot has the keys of its checkpoint.
    has_droid_layout: bool
    cameras: tuple[str, ...]  # Their keys in a request.
    resolutions: tuple[tuple[int, int], ...]  # Sizes are (height, width).
    crop_scale: float
    view_size: tuple[int, int]
    fps: float
    state: tuple[Channel, ...]
    actions: tuple[Channel, ...]
    wording: prompts.Wording
    text_length: int


def read_embodiment(repository: Repository, options: Options) -> Embodiment:
    conf = repository.document(CONF)
    robots = repository.document(METADATA)
    name = _choose(robots, options.embodiment)
    transforms = _read_transforms(lookup(conf, CONF, "transforms", name, "transforms") or ())
    cameras = [
        parse_config(_Camera, lookup(robots, METADATA, name, "modalities", "video", _field(key)), f"{METADATA}, {key}")
        for key in transforms.video_concat_order
    ]
    tag = str(robots[name].get("embodiment_tag", name))
    has_droid_keys = tag == _DROID and sorted(transforms.video_concat_order) == sorted(_DROID_CAMERAS)
    relative = _relative_fields(conf, transforms)

    def channel(key: str, is_relative: bool = False) -> Channel:
        size, statistics = _read_field(robots, name, key, transforms.normalization_modes.get(key))
        state_key = f"observation/{_field(key)}" if has_droid_keys else f"state.{_field(key)}"
        return Channel(key, state_key, size, transforms.normalization_modes.get(key), statistics, is_relative)

    embodiment = Embodiment(
        tag=tag,
        has_droid_keys=has_droid_keys,
        has_droid_layout=tag == _DROID and len(cameras) >= 3,
        cameras=tuple(_DROID_CAMERAS[key] if has_droid_keys else key for key in transforms.video_concat_order),
        resolutions=tuple((camera.resolution[1], camera.resolution[0]) for camera in cameras),
        crop_scale=transforms.scale,
        view_size=(transforms.height, transforms.width),
        fps=cameras[0].fps,
        state=tuple(map(channel, transforms.state_concat_order)),
        actions=tuple(channel(key, _field(key) in relative) for key in transforms.action_concat_order),
        wording=_read_wording(tag, transforms, options.template),
        text_length=transforms.max_length,
    )
    _check_actions(embodiment)
    return embodiment


def lookup(document: Any, file: str, *keys: str) -> Any:
    for depth, key in enumerate(keys, 1):
        if not isinstance(document, dict) or key not in document:
            raise StartupError(f"{file} has no {'.'.join(keys[:depth])}")
        document = document[key]
    return document


def _field(key: str) -> str:
    """`joint_position` of `state.joint_position`."""
    return key.partition(".")[2]


def _choose(robots: Any, chosen: str | None) -> str:
    """conf.yaml lists every robot that the authors' code knew. Only metadata.json tells which were trained on."""
    names = list(robots) if isinstance(robots, dict) else []
    if chosen is not None:
        if chosen not in names:
            raise StartupError(f"--option embodiment={chosen}: {METADATA} has only {', '.join(names) or 'no robot'}")
        return chosen
    if not names:
        raise StartupError(f"{METADATA} names no robot")
    if len(names) == 1:
        return str(names[0])
    several = f"{METADATA} has several robots; choose with --option embodiment={'|'.join(names)}"
    if _DROID not in names:
        raise StartupError(several)
    log.warning("serving %s, but %s", _DROID, several)  # The first release served it among any others.
    return _DROID


def _read_transforms(transforms: Any) -> _Transforms:
    modes: dict[str, str] = {}
    settings: dict[str, Any] = {}
    for transform in transforms:
        kind = str(lookup(transform, CONF, "_target_")).rpartition(".")[2]
        _check_transform(kind, transform)
        if kind in _READ_TRANSFORMS:
            settings |= {key: value for key, value in transform.items() if value is not None}
            modes |= transform.get("normalization_modes") or {}
    return parse_config(_Transforms, settings | {"normalization_modes": modes}, CONF)


def _check_transform(kind: str, transform: dict[str, Any]) -> None:
    if kind in _REFUSED_TRANSFORMS:
        raise StartupError(f"{CONF}: {kind} is not supported")
    if transform.get("target_rotations"):
        raise StartupError(f"{CONF}: target_rotations of {kind} is not supported")
    if kind in _TRANSFORMS_WITHOUT_EFFECT and kind != "VideoToTensor":
        return
    for key, supported in {"backend": "torchvision", "interpolation": "linear"}.items():
        if transform.get(key) not in (None, supported):
            raise StartupError(f"{CONF}: the {key} of {kind} is {transform[key]}; only {supported} is supported")
    if kind not in (*_READ_TRANSFORMS, *_TRANSFORMS_WITHOUT_EFFECT):
        log.warning("%s has a %s, which is not known here and is left out", CONF, kind)


def _relative_fields(conf: Any, transforms: _Transforms) -> list[str]:
    relativity = parse_config(_Relativity, conf, CONF)
    if not relativity.relative_action:
        return []
    if relativity.relative_action_keys is None:
        fields = ", ".join(_field(key) for key in transforms.action_concat_order if "gripper" not in key)
        raise StartupError(f"{CONF}: relative_action needs relative_action_keys; training then used [{fields}]")
    return relativity.relative_action_keys


def _read_field(
    robots: Any, robot: str, key: str, normalisation: Normalisation | None
) -> tuple[int, tuple[tuple[float, ...], ...]]:
    """Its size, and the statistics that its normalisation reads."""
    kind, _, field = key.partition(".")
    origin = f"{METADATA}, {key}"
    (size,) = parse_config(_Modality, lookup(robots, METADATA, robot, "modalities", kind, field), origin).shape
    statistics = []
    for name in STATISTICS.get(normalisation or "", ()):
        stored = lookup(robots, METADATA, robot, "statistics", kind, field, name)
        values = parse_config(_Statistic, stored, f"{origin}, {name}").root
        if len(values) != size:
            raise StartupError(f"{origin}: {name} has {len(values)} numbers, and the shape says {size}")
        statistics.append(values)
    return size, tuple(statistics)


def _read_wording(tag: str, transforms: _Transforms, template: str | None) -> prompts.Wording:
    number = transforms.embodiment_tag_mapping.get(tag, prompts.DROID_ID if tag == _DROID else None)
    template = template or prompts.TEMPLATES.get(number)
    if template is None:
        raise StartupError(
            f"no prompt template is known for the robot {tag}, and checkpoints do not hold theirs; "
            f"give the one that it was trained with as --option template='... {prompts.PLACEHOLDER} ...'"
        )
    return prompts.Wording(
        template,
        transforms.default_instruction,
        transforms.always_use_default_instruction,
        transforms.formalize_language,
    )


def _check_actions(embodiment: Embodiment) -> None:
    state_sizes = {channel.key: channel.size for channel in embodiment.state}
    for channel in embodiment.actions:
        if channel.normalisation == "scale":
            raise StartupError(f"{CONF}: {channel.name} is normalised by scale, which cannot be undone")
        if channel.relative and state_sizes.get(channel.key) != channel.size:
            raise StartupError(f"{CONF}: {channel.name} is relative, but no state has its name and its size")
