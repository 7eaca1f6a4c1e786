"""The speed targets for a GPU, and the summary that sets the results of `make gpu-check` beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """For one H100."""

    title: str
    part: str
    figure: str
    unit: str  # A time in "ms" or "s" is a limit, and a speed-up in "x" or a rate in "fps" a minimum.
    goal: float | None

    def row(self, figures: Mapping[str, float]) -> str:
        goal = "" if self.goal is None else f"{self.goal:g} {self.unit}"
        if self.figure not in figures:
            return f"{self.title:58}{goal:>8}  not measured"
        value = figures[self.figure] * (1000 if self.unit == "ms" else 1)
        measured = f"{value:.{0 if self.unit == 'ms' else 2}f} {self.unit}"
        return f"{self.title:58}{goal:>8}{measured:>10}  {self._verdict(value)}".rstrip()

    def _verdict(self, value: float) -> str:
        if self.goal is None:
            return ""
        is_met = value >= self.goal if self.unit in ("x", "fps") else value <= self.goal
        return "met" if is_met else "missed"


TARGETS = [
    Target("Self-Forcing, the transformer's sixth chunk", "self-forcing", "sixth chunk", "ms", 310),
    Target("Self-Forcing, the sixth chunk through the socket", "chunk", "sixth chunk", "ms", None),
    Target("Self-Forcing with TAEHV, a stream through the socket", "self-forcing-taehv", "rate", "fps", 34),
    Target("LingBot-World v2 1.3B with TAEHV, the same", "lingbot-world", "rate", "fps", 16),
    Target("Wan decoding through the route, against diffusers' VAE", "wan-decoding", "decoding", "x", 2.5),
    Target("Wan decoding by the VAE alone, against diffusers' VAE", "vae", "decode", "x", 2.5),
    Target("DreamZero, a call through the socket", "dreamzero", "call", "s", 1.4),
    Target("DreamZero with speed=realtime, a call through the socket", "dreamzero-realtime", "call", "s", 0.8),
]


@dataclass(frozen=True)
class Outcome:
    part: str
    seconds: float
    failure: str | None
    figures: dict[str, float]


def summary(machine: str, outcomes: Sequence[Outcome]) -> str:
    lines = [machine, ""]
    for each in outcomes:
        verdict = "passed" if each.failure is None else f"FAILED: {each.failure}; see {each.part}.log"
        lines.append(f"{each.part:20}{each.seconds:5.0f} s  {verdict}")
    figures = {each.part: each.figures for each in outcomes}
    if rows := [target.row(figures[target.part]) for target in TARGETS if target.part in figures]:
        lines += ["", f"{'the targets are for one H100':58}{'target':>8}{'measured':>10}", *rows]
    return "\n".join(lines) + "\n"
