"""The two classes that a model family implements, `Adapter` and `Model`, and what they take and return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import nn

from worldsvc.diffusion.transformer.attention import Context
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.lora.merging import Loras
from worldsvc.media.video import Video
from worldsvc.protocol.audio import AudioRequest
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.protocol.images import ImageRequest
from worldsvc.protocol.jobs import JobRequest
from worldsvc.protocol.parsing import parse
from worldsvc.protocol.videos import VideoRequest
from worldsvc.repository import Repository
from worldsvc.slices import Pause, Slices, T
from worldsvc.state import SessionStateManager, trees
from worldsvc.timing import Timing as Timing

trees.allow_dataclass(Context)

Values: TypeAlias = Mapping[str, Any]  # A step's inputs or outputs, by name.


@dataclass(frozen=True)
class Progress:
    """How far a one-shot request has come with its current output."""

    share: float  # From 0 to 1.


@dataclass(frozen=True)
class Output:
    """A whole image, uint8 [H, W, 3 or 4], or a whole sound, float32 [channels, samples]."""

    array: NDArray[Any]


# The work of a one-shot request. It yields its progress, its next frames or output, or nothing to let other work run.
Generation: TypeAlias = Generator[Progress | Video | Output | Pause, None, None]
OnFrames: TypeAlias = Callable[[torch.Tensor], None]
Image: TypeAlias = NDArray[np.uint8]  # RGB [H, W, 3], of any size.


@dataclass(frozen=True)
class Step:
    """The session that `open`, `step` or `finalize` is called for."""

    session_id: str
    manager: SessionStateManager
    mode: str
    timing: Timing = field(default_factory=Timing)
    sampled: dict[str, Any] = field(default_factory=dict)  # The results of `sample`, by name.
    replaying: bool = False  # Whether recovery is running this step again, from the journal.
    # In a replay: how many steps follow before the session is next seen. If any do, this step's outputs are dropped.
    steps_to_follow: int = 0
    # If a client wants frames early: call it with the chunk's next ones as they are made, [1, 3, T, H, W] in [-1, 1].
    on_frames: OnFrames | None = None
    # The step may leave its decoding to `Model.decode_deferred`, and output `deferred_frame_count` instead.
    may_defer_frames: bool = False
    outputs: Collection[str] | None = None  # If the client has chosen some. The server drops any others.

    def wants(self, output: str, unasked: bool = True) -> bool:
        """Whether to spend work on an output. `unasked` says whether a client that chooses none gets it."""
        return unasked if self.outputs is None else output in self.outputs

    @classmethod
    def for_job(cls, mode: str, timing: Timing) -> "Step":
        """A private session, for a model that makes one-shot video by stepping."""
        return cls("job", SessionStateManager(), mode, timing)

    def sample(self, name: str, work: Slices[T]) -> Slices[T]:
        """Run `work`, and write its result to the journal. Recovery reads the result back, and does not run `work`."""
        if not self.replaying:
            with self.timing.replayed(False):
                self.sampled[name] = yield from work
        result: T = self.sampled[name]
        return result


@dataclass(frozen=True)
class MemoryPlan:
    """How many bytes a model needs, worked out from its configuration alone."""

    weights: dict[str, int]  # By network.
    items: dict[str, int]  # The most that each item of a session holds, under its name in `/stats`.
    session: int  # The most that a session holds at once. Items need not peak together.
    on_request: dict[str, int]  # Further items, held only by sessions that ask for frames.
    workspace: int  # Scratch memory that all sessions share.
    units: dict[str, int] = field(default_factory=dict)  # Sizes that explain the items, such as the KV of one frame.
    note: str = ""  # Printed under the plan.
    working: int = 0  # What a running step needs: activations, and new state beside the old. If 0, it is measured.


class Model:
    """Loaded weights. All that changes lives in the session, so any number of sessions may interleave.

    Inputs have been validated against the description. If an operation raises or is cancelled, the worker undoes
    what it stored, which is why a stored tensor must never be written in place.
    """

    networks: nn.Module
    constants: object = ()  # Tensors that were computed once and serve every session.
    loras: Loras | None = None  # For the description's `lora_targets`.
    cpu_threads: int | None = None  # More threads than this do not make it faster.
    journal_length = 32  # The longest journal, in changes, before a snapshot replaces it.
    workspace_bytes = 0  # One layer's keys and values in the largest pass.
    scratch_bytes = 0  # Memory that some steps need, beyond what the warm-up measures.
    warm_up_steps = 1  # How many steps it takes to do every kind of work once.
    replays_cheaply = False  # Replaying a journal costs less than writing the whole state and reading it back.
    defers_frames = False  # It has a `decode_deferred`.

    def warm_up_inputs(self, mode: str) -> list[Values]:
        """The inputs of steps that take a session through every shape and to its largest size. Missing ones are 0."""
        return [{}] * self.warm_up_steps

    def warm_up_job(self) -> Generation:
        """One-shot work for the warm-up, to run the shapes that no session has."""
        yield from ()

    def session_bytes(self, mode: str, inputs: Values) -> int:
        """The most that a session holds after an operation with these inputs. It is reserved beforehand."""
        return 0

    def job_bytes(self, request: JobRequest) -> int | None:
        """The most that a one-shot request holds, besides the weights. None: as much as a session and its step."""
        return None

    def durable_form(self, items: dict[str, Any]) -> dict[str, Any] | None:
        """The items that a snapshot must hold. None postpones the snapshot, because a later one will be far smaller.

        It is also given each mark's items, and those of a session that waits on the host. If it raises, all are stored.
        """
        return items

    def drop_unused_state(self, step: Step) -> bool:
        """Drop the state that no later step reads, and return whether there was any.

        It runs before a step, to free memory for the step's results. It is not undone if the step fails.
        """
        return False

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        """Give a new session its first state."""
        yield from ()

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        """Advance a session by one chunk. The output `frames` is a `Video`, and other outputs are NumPy arrays."""
        raise NotImplementedError("a model that describes modes must step sessions")

    def finalize(self, step: Step) -> Slices[None]:
        """Do work that the reply did not need, such as the commit pass. It runs after the reply has been sent.

        It may fail or never be called, so `step` must first do that work if it is still undone.
        """
        yield from self.settle(step)

    def reseed(self, step: Step, seed: int) -> None:
        """Make the session's later noise follow from another seed. By default that is its item `seed`."""
        session = step.manager.get_or_create_session(step.session_id)
        if session.get("seed") is None:
            raise bad_input("seeds", "this model's sessions have no seed that could be changed")
        session.put("seed", seed)

    def encode_image(self, image: Image) -> Slices[NDArray[np.float32]]:
        """One frame of the output `latents`, for a picture of the size of the output `frames`."""
        raise ServiceError(Code.UNSUPPORTED, "this model does not encode pictures")

    def decode_deferred(self, step: Step) -> Slices[Video]:
        """The frames that the last step deferred.

        From its first pause on, it may run beside the next step, which then defers its own. It may also never be
        called, so `step` must first do whatever decoding the state still needs.
        """
        raise NotImplementedError("a model that defers frames must decode them")

    def settle(self, step: Step) -> Slices[None]:
        """The first release's name for `finalize`. Overriding either has the same effect."""
        yield from ()

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        """Make one video of at least `request.frames` frames. `output` is its index in the request, from 0."""
        raise NotImplementedError("a model that offers video must generate it")

    def make_images(self, request: ImageRequest, images: Sequence[Image], timing: Timing) -> Generation:
        """Yield an `Output` for each image that the request asks for. `images` are those to edit, if any."""
        raise NotImplementedError("a model that offers images must make them")

    def make_audio(self, request: AudioRequest, timing: Timing) -> Generation:
        """Yield the sound as one `Output`."""
        raise NotImplementedError("a model that offers audio must make it")


class NoOptions(BaseModel):
    """For an adapter that takes no `--option`."""


class Adapter(ABC):
    """One checkpoint of a family. Constructing it reads configurations only."""

    Options: type[BaseModel] = NoOptions  # What `--option` may set.
    built_in: Path | None = None  # Weights that ship with the adapter, and are served under its family's name.
    hub_ids: tuple[str, ...] = ()  # Hub ids that are recognised as this family's without asking the hub.
    prefers_fp8 = False  # Use FP8 even without `--fp8`, if the device has it.

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        self._repository = repository
        self._given_options = parse(self.Options, options, "--option")

    def fingerprint(self) -> str:
        """Identifies the files that were read, and the options that differ from their defaults.

        A stored session goes on only with a model that has the same fingerprint.
        """
        return f"{self._repository.fingerprint()}/{self._given_options.model_dump_json(exclude_defaults=True)}"

    @staticmethod
    @abstractmethod
    def recognises(repository: Repository) -> bool:
        """Whether this folder or hub id holds a checkpoint of this family."""

    @abstractmethod
    def describe(self) -> Description:
        """What the model takes and gives. The server validates requests against it."""

    @abstractmethod
    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        """The memory that the model needs in `dtype`. Without a prompt, the plan is for the longest prompt."""

    def outline(self) -> nn.Module | None:
        """The networks on the meta device. With them, a plan can allow for offload and FP8."""
        return None

    def flops_per_second(self) -> float | None:
        """The operations that a session takes for each second of its video, or of its robot's time. None: unknown."""
        return None

    def trusts_plan(self) -> bool:
        """False if files that are not downloaded yet seem to differ from those that the plan assumes."""
        return True

    @abstractmethod
    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> Model:
        """Download and load the weights. Raises `StartupError` if they cannot be used."""
