"""The families and the cards."""

from dataclasses import dataclass

# By the size on the box, the GiB that torch reports: an RTX 4090's, an RTX 5090's, an RTX 6000 Ada's and an H100's.
CARDS: dict[float, float] = {24: 23.5, 32: 31.3, 48: 47.3, 80: 79.2}

# How many steps fill a session's window. The last of them is a steady one. Wan has no sessions.
STEPS = {
    "self-forcing": 8,
    "longlive": 5,
    "krea": 4,
    "causal-forcing": 22,
    "lingbot-world": 9,
    "lingbot-world-14b": 11,
    "matrix-game": 4,
    "dreamzero": 4,
    "lingbot-va": 38,
    "wan": 0,
}


@dataclass(frozen=True)
class Case:
    family: str
    card: float  # A key of `CARDS`, or else GiB.
    options: tuple[str, ...] = ()  # Each is NAME=VALUE, as for `--option`.
    settings: tuple[str, ...] = ()  # Each is NAME=VALUE, for a field of `Settings`.

    @property
    def gib(self) -> float:
        return CARDS.get(self.card, self.card)

    @property
    def moves_a_session(self) -> bool:
        """That really writes gigabytes, so it is done on the largest card only, and not for 28 GiB."""
        return self.steps > 0 and self.card == max(CARDS) and self.family != "lingbot-world-14b"

    @property
    def steps(self) -> int:
        return STEPS[self.family]
