"""What a robot sends to DreamZero, and what it gets back."""

from typing import Any, Literal

from worldsvc.adapters.decoding.latents import latents_field
from worldsvc.adapters.dreamzero.channels import Channel
from worldsvc.adapters.dreamzero.config import BLOCK, DreamZeroConfig
from worldsvc.adapters.dreamzero.embodiment import Embodiment
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.adapters.fields import PROMPT, RETURN_FRAMES
from worldsvc.sdk import Field, Mode, Policy

TICKS_PER_FRAME = 3  # A call's 8 frames span 24 control steps.
_FRAME_AGES = (23, 16, 8, 0)  # As the authors' test client sends them.


def policy_mode(config: DreamZeroConfig, options: Options, decoder: Field) -> Mode:
    """The authors' server for DROID fills in what a request lacks. For other robots that would hide a mistyped key."""
    robot = config.robot
    is_strict = not robot.has_droid_keys
    any_size = config.shrunk_size is not None
    camera = Field(kind="frames", shape=(*config.resolution, 3), any_size=any_size, required=is_strict)
    action_size = sum(channel.size for channel in robot.actions)
    return Mode(
        start={"decoder": decoder},
        inputs={
            **dict.fromkeys(robot.cameras, camera),
            **{channel.key: Field(kind="array", shape=(channel.size,), required=is_strict) for channel in robot.state},
            "prompt": PROMPT.model_copy(update={"default": robot.wording.default_task if is_strict else ""}),
            "return_frames": RETURN_FRAMES,
            "seed": Field(kind="integer", about="the seed of this call's noise"),
        },
        outputs={
            "actions": Field(kind="array", shape=(config.head.action_horizon, action_size), required=True),
            "frames": Field(kind="frames", shape=(*config.video_size, 3)),
            "latents": latents_field(config.vae, BLOCK, *config.video_size),
        },
        ignored=("observation/cartesian_position",) if robot.has_droid_keys else (),
        policy=_policy(robot, options),
    )


def robot_metadata(config: DreamZeroConfig) -> dict[str, Any]:
    robot = config.robot
    if robot.has_droid_keys:  # RoboArena's conformance script refuses any further key.
        return {
            "image_resolution": list(config.resolution),
            "needs_wrist_camera": True,
            "n_external_cameras": 2,
            "needs_stereo_camera": False,
            "needs_session_id": True,
            "action_space": "joint_position",
        }
    return {
        "embodiment": robot.tag,
        "image_resolution": list(config.resolution),
        "cameras": list(robot.cameras),
        "state": {channel.key: channel.size for channel in robot.state},
        "actions": {channel.name: channel.size for channel in robot.actions},
        "action_horizon": config.head.action_horizon,
        "fps": robot.fps,
    }


def _policy(robot: Embodiment, options: Options) -> Policy:
    kinds = [_action_kind(channel, robot) for channel in robot.actions for _ in range(channel.size)]
    settings: dict[str, Any] = {"frame_ages": _FRAME_AGES}
    if options.history == "streaming":
        settings = {"frame_stride": TICKS_PER_FRAME}
    if None not in kinds:
        settings |= {"action_kind": kinds[0] if len(set(kinds)) == 1 else tuple(kinds), "promises": "held"}
    return Policy(**settings)


def _action_kind(channel: Channel, robot: Embodiment) -> Literal["position", "velocity"] | None:
    """Checkpoints do not say. A wrong guess would move a robot that should stand still, so only clear cases count."""
    words = set(channel.name.partition(".")[2].split("_"))
    if words & {"velocity", "vel"}:
        return "velocity"
    has_state = any(state.key == channel.key for state in robot.state)
    return "position" if channel.relative or (has_state and words & {"position", "pos"}) else None
