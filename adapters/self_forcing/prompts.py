"""From a session's prompt to the context of its next chunk."""

from torch import Tensor
from torch.nn import functional

from worldsvc.adapters.self_forcing.state import StreamState
from worldsvc.adapters.text_contexts import TextContexts
from worldsvc.sdk.wan import TextEncoder, WanTransformer


class Prompts:
    """A change of prompt is blended in over `blend` chunks. The new prompt's weight goes evenly from 0 to 1."""

    def __init__(self, encoder: TextEncoder, transformer: WanTransformer, length: int, blend: int) -> None:
        self._encoder = encoder
        self._transformer = transformer
        self._length = length
        self._last_step = blend - 1
        self._contexts = TextContexts(encoder, transformer, length)

    def advance(self, state: StreamState, ids: tuple[int, ...]) -> None:
        """Call this once for each chunk. `text_context` stays the same object unless it changes."""
        if ids != state.prompt_ids:
            is_first = not state.prompt_ids
            state.prompt_ids = ids
            if self._last_step == 0:  # There is no blending.
                state.text_context = self._contexts.of(ids)
            elif is_first:
                state.blend_rows = (self._encoder(ids),)
                state.text_context = self._contexts.of(ids, state.blend_rows[0])
            else:
                state.blend_rows = (self._rows(state), self._encoder(ids))
                state.blend_step = 0
        elif len(state.blend_rows) > 1:
            state.blend_step += 1
            if state.blend_step < self._last_step:
                state.text_context = self._transformer.text_context(self._rows(state), self._length)
            else:
                state.blend_rows = state.blend_rows[1:]
                state.text_context = self._contexts.of(ids, state.blend_rows[0])

    def _rows(self, state: StreamState) -> Tensor:
        """The text embeddings at the blend's current step."""
        if len(state.blend_rows) == 1:
            return state.blend_rows[0]
        longest = max(rows.shape[1] for rows in state.blend_rows)
        old, new = (functional.pad(rows, (0, 0, 0, longest - rows.shape[1])) for rows in state.blend_rows)
        return old.lerp(new, state.blend_step / self._last_step)
