"""What a DreamZero session holds."""

from torch import Tensor

from worldsvc.adapters.decoding.stream import DecoderState
from worldsvc.adapters.encoder_stream import EncoderStreamView
from worldsvc.sdk import Item
from worldsvc.sdk.wan import Context


class DreamZeroStateAdapter(EncoderStreamView):
    """The view through which the DreamZero adapter keeps its state in a `SessionStateManager`.

    Public are `vae_enc_feat_map`, `vae_encoder_out`, `append_vae_encoder_chunk` and `reset_vae_encoder_stream`.
    """


class EpisodeState(DreamZeroStateAdapter, DecoderState):
    """The rest of the state, which is not public."""

    seed: Item[int] = Item()
    prompt_ids: Item[tuple[int, ...]] = Item(tuple)  # Empty before the first call.
    camera_frames: Item[dict[str, Tensor]] = Item(dict)  # The newest four views of each camera, on the host.
    pending_frames: Item[tuple[Tensor, ...]] = Item(tuple)  # Canvases that wait for the streaming encoder.
    position: Item[int] = Item(int)  # The latent frame that the next call denoises.

    # These last for one window.
    text_context: Item[Context] = Item()
    image_context: Item[Context] = Item()
    condition: Item[Tensor] = Item()  # The anchor and the grey frames after it, encoded as far as has been needed.
    condition_encoder_cache: Item[tuple[Tensor, ...]] = Item(tuple)
    kv_cache: Item[tuple[tuple[Tensor, ...], ...]] = Item(tuple)  # The positive prompt's blocks, and the negative's.


WINDOW_ITEMS = (
    "text_context",
    "image_context",
    "condition",
    "condition_encoder_cache",
    "kv_cache",
    "vae_decoder_cache",
    "decoder_latents",
    "undecoded",
)
