"""The KV cache, in which video and actions lie together."""

from dataclasses import dataclass

from torch import Tensor

_TOKEN_AXIS = 3


@dataclass(frozen=True)
class Cache:
    """An entry is what one pass has kept. Every method returns a new cache."""

    entries: tuple[tuple[Tensor, ...], ...] = ()  # Oldest first, each with a block for each branch of guidance.
    predicted: int = 0  # How many of the newest entries are of what was only imagined.

    @property
    def tokens(self) -> int:
        return sum(entry[0].shape[_TOKEN_AXIS] for entry in self.entries)

    def branch(self, number: int) -> tuple[Tensor, ...]:
        return tuple(entry[number] for entry in self.entries)

    def cut_to(self, tokens: int) -> "Cache":
        """Without its oldest tokens."""
        entries = list(self.entries)
        excess = self.tokens - tokens
        while entries and excess >= entries[0][0].shape[_TOKEN_AXIS]:
            excess -= entries.pop(0)[0].shape[_TOKEN_AXIS]
        if entries and excess > 0:  # A view would keep the whole block alive.
            entries[0] = tuple(block[:, :, :, excess:].clone() for block in entries[0])
        return Cache(tuple(entries), min(self.predicted, len(entries)))

    def with_entry(self, blocks: tuple[Tensor, ...], is_predicted: bool) -> "Cache":
        return Cache((*self.entries, blocks), self.predicted + is_predicted)

    def without_predictions(self) -> "Cache":
        return Cache(self.entries[: len(self.entries) - self.predicted])
