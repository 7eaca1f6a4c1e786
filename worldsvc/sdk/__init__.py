"""The names that an adapter is written against. `docs/adding-a-model.md` explains them.

Wan's networks, samplers and files are in `worldsvc.sdk.wan`, which takes longer to import.
"""

from worldsvc.diffusion.transfers import to_device
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.checkpoint import CheckpointFile, Weights
from worldsvc.diffusion.weights.loading import Source, weight_bytes
from worldsvc.diffusion.weights.loading import place as place_network
from worldsvc.diffusion.weights.lora.merging import Loras
from worldsvc.media.video import Video
from worldsvc.progress import Meter as ProgressLog
from worldsvc.protocol.audio import AudioOffer, AudioRequest
from worldsvc.protocol.controls import read_script as read_controls
from worldsvc.protocol.description import Control, Description, Field, Mode
from worldsvc.protocol.errors import ServiceError, StartupError, bad_input
from worldsvc.protocol.images import ImageOffer, ImageRequest
from worldsvc.protocol.jobs import JobRequest
from worldsvc.protocol.parsing import parse as parse_config
from worldsvc.protocol.policy import Policy
from worldsvc.protocol.videos import VideoOffer, VideoRequest
from worldsvc.repository import Repository
from worldsvc.sdk.adapter import Adapter, Generation, Image, MemoryPlan, Model, Output, Progress, Step, Values
from worldsvc.sdk.requests import video_request
from worldsvc.slices import Slices, finish
from worldsvc.state import LatentBuffer, SessionState, SessionStateManager
from worldsvc.state.view import Item, SessionView
from worldsvc.timing import Timing

__all__ = [
    "Adapter",
    "AudioOffer",
    "AudioRequest",
    "CheckpointFile",
    "Control",
    "Description",
    "Field",
    "Generation",
    "Image",
    "ImageOffer",
    "ImageRequest",
    "Item",
    "JobRequest",
    "LatentBuffer",
    "Loras",
    "MemoryPlan",
    "Mode",
    "Model",
    "Output",
    "Policy",
    "Progress",
    "ProgressLog",
    "Repository",
    "ServiceError",
    "SessionState",
    "SessionStateManager",
    "SessionView",
    "Slices",
    "Source",
    "StartupError",
    "Step",
    "Timing",
    "Values",
    "Video",
    "VideoOffer",
    "VideoRequest",
    "Weights",
    "Workspace",
    "bad_input",
    "finish",
    "parse_config",
    "place_network",
    "read_controls",
    "to_device",
    "video_request",
    "weight_bytes",
]
