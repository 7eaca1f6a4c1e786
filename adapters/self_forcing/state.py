"""What a session of the Self-Forcing family holds."""

from torch import Tensor

from worldsvc.adapters.rollout.state import RolloutState
from worldsvc.sdk import Item
from worldsvc.sdk.wan import Context


class StreamState(RolloutState):
    prompt_ids: Item[tuple[int, ...]] = Item(tuple)  # Empty before the first step.
    text_context: Item[Context] = Item()
    blend_rows: Item[tuple[Tensor, ...]] = Item(tuple)  # The encoded prompts that a blend goes from and to.
    blend_step: Item[int] = Item(int)
    sink_start: Item[int] = Item(int)  # The position that the sink's first frame was committed at.
    given: Item[int] = Item(int)  # How many latent frames came from the start image or video.
    first_latent: Item[Tensor] = Item()  # A rebuilt cache begins with this frame, until anchors take its place.
    anchors: Item[tuple[Tensor, ...]] = Item(tuple)  # Video frames. The oldest is encoded alone, to begin that cache.
