"""The solver of few-step distilled models."""

from collections.abc import Callable, Sequence

from torch import Tensor

from worldsvc.diffusion.sampling.schedule import TRAINING_STEPS, training_sigmas


class Renoising:
    """One run through `sigmas`. Each step predicts the clean sample, and adds fresh noise for the next level.

    `noise_sigmas` say how much noise each step adds, for a model in which that is not exactly the next of `sigmas`.
    """

    def __init__(
        self,
        sigmas: Sequence[float],
        sample: Tensor,
        draw_noise: Callable[[], Tensor],
        noise_sigmas: Sequence[float] = (),
    ) -> None:
        self.sample = sample
        self._intervals = zip(sigmas, noise_sigmas or sigmas[1:], strict=False)
        self._draw_noise = draw_noise

    @staticmethod
    def sigmas_for(timesteps: Sequence[float], shift: float) -> list[float]:
        """The noise levels of a run, ending with 0.

        Distilled models pair a timestep with the nearest level of their training table, not with timestep / 1000.
        """
        table = training_sigmas(shift)[1:].flip(0)  # It has no 0, and of two levels that are as near the higher wins.
        nearest = [(TRAINING_STEPS * table - timestep).abs().argmin() for timestep in timesteps]
        return [*(float(table[index]) for index in nearest), 0]

    def step(self, velocity: Tensor) -> None:
        """Advance `sample`, given the velocity at it."""
        start, end = next(self._intervals)
        clean = self.sample.sub(velocity, alpha=start)
        self.sample = clean.lerp(self._draw_noise(), end) if end else clean
