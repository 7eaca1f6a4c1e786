"""The keys and values of prompts."""

from weakref import WeakValueDictionary

from torch import Tensor

from worldsvc.sdk.wan import Context, TextEncoder, WanTransformer


class TextContexts:
    """Sessions with the same prompt share its keys and values, which are freed with the last of those sessions."""

    def __init__(self, encoder: TextEncoder, transformer: WanTransformer, length: int) -> None:
        self._encoder = encoder
        self._transformer = transformer
        self._length = length
        self._shared: WeakValueDictionary[tuple[int, ...], Context] = WeakValueDictionary()

    def of(self, ids: tuple[int, ...], rows: Tensor | None = None) -> Context:
        """`rows` are the text encoder's, if it has run already."""
        if (context := self._shared.get(ids)) is None:
            rows = self._encoder(ids) if rows is None else rows
            context = self._transformer.text_context(rows, self._length)
            self._shared[ids] = context
        return context
