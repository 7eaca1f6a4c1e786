"""Many remote play sessions as one Gymnasium vector environment."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv, utils
from numpy.typing import ArrayLike, NDArray

from worldsvc.client.asynchronous import AsyncSession
from worldsvc.client.blocking import Client
from worldsvc.client.decoding import Frames
from worldsvc.client.playable import Playable, Start, take_over
from worldsvc.protocol.arrays import stack_padded
from worldsvc.protocol.codec import MAX_TOGETHER
from worldsvc.protocol.errors import ServiceError

_Flags = NDArray[np.bool_]


class RemoteVectorEnv(VectorEnv[Frames, Any, NDArray[Any]]):
    """Each of `num_envs` environments is a `RemoteEnv`, and one message steps them all.

    `reward(frames, actions)` and `terminated(frames)` return a value for each environment. Their `frames` are
    [num_envs, T, H, W, 3], as in `info`. An environment that has ended is reset by the next step, with a reward of 0.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(
        self,
        client: Client,
        start: Start,
        num_envs: int,
        model: str | None = None,
        *,
        reward: Callable[[Frames, Any], ArrayLike] | None = None,
        terminated: Callable[[Frames], ArrayLike] | None = None,
        max_episode_steps: int | None = None,
        prompt: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        self._sessions: dict[int, AsyncSession] = {}
        self._pid = os.getpid()  # Of the process whose sessions those are.
        if not 1 <= num_envs <= MAX_TOGETHER:
            raise ValueError(f"num_envs must be from 1 to {MAX_TOGETHER}; got {num_envs}")
        self._client = client
        self._playable = Playable(client, model, start)
        self._reward = reward or (lambda frames, actions: np.zeros(num_envs))
        self._terminated = terminated or (lambda frames: np.zeros(num_envs, bool))
        self._max_steps = np.inf if max_episode_steps is None else max_episode_steps
        self._prompt = prompt
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.single_action_space = self._playable.action_space
        self.single_observation_space = self._playable.observation_space
        self.action_space = utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = utils.batch_space(self.single_observation_space, num_envs)
        self._randoms = [seeding.np_random()[0] for _ in range(num_envs)]
        self._chunks: list[Frames] = [np.empty(0, np.uint8)] * num_envs  # Each one's newest frames.
        self._steps = np.zeros(num_envs, int)
        self._has_ended = np.zeros(num_envs, bool)
        self._needs_reset = np.ones(num_envs, bool)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frames, dict[str, Any]]:
        """With one `seed`, environment i gets `seed + i`. `options["reset_mask"]` resets only some."""
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seed = range(seed, seed + self.num_envs)
        seeds = self._for_each("seed", [None] * self.num_envs if seed is None else seed, object)
        mask = self._for_each("reset_mask", (options or {}).get("reset_mask", [True] * self.num_envs), bool)
        self._take_over_sessions(needed=~mask)
        for index in np.flatnonzero(mask):
            if seeds[index] is not None:
                self._randoms[index] = seeding.np_random(int(seeds[index]))[0]
        starts = self._draw_starts(mask)
        self._client._together([self._restart(index, *start) for index, start in starts.items()])
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[Frames, NDArray[np.float64], _Flags, _Flags, dict[str, Any]]:
        inputs = [self._playable.inputs(action) for action in utils.iterate(self.action_space, actions)]
        if len(inputs) != self.num_envs:
            raise ValueError(f"expected an action for each of the {self.num_envs} environments; got {len(inputs)}")
        self._take_over_sessions(needed=np.ones(self.num_envs, bool))
        goes_on = ~self._has_ended
        starts = self._draw_starts(self._has_ended)
        restarts = [self._restart(index, *start) for index, start in starts.items()]
        steps = [self._advance(index, each) for index, each in enumerate(inputs) if goes_on[index]]
        before = self._steps.copy()
        try:
            self._client._together(restarts + steps)
        except BaseException:
            self._needs_reset |= (self._steps != before).any()  # Some have stepped, and their rewards are lost.
            raise
        frames = stack_padded(self._chunks, axis=0)
        rewards = np.where(goes_on, self._for_each("reward", self._reward(frames, actions), float), 0)
        terminated = goes_on & self._for_each("terminated", self._terminated(frames), bool)
        truncated = self._steps >= self._max_steps
        self._has_ended = terminated | truncated
        return self._observations(), rewards, terminated, truncated, {"frames": frames, "_frames": goes_on}

    def render(self) -> tuple[Any, ...]:
        return tuple(self._observations())

    def close_extras(self, **_: Any) -> None:
        sessions, self._sessions = self._sessions, {}
        if sessions and self._pid == os.getpid():
            self._client._together([session.close() for session in sessions.values()])

    def _draw_starts(self, mask: _Flags) -> dict[int, tuple[dict[str, Any], Frames]]:
        """On the caller's thread, because the user's function may be slow, or may call the client."""
        return {index: self._playable.draw_start(self._randoms[index]) for index in np.flatnonzero(mask).tolist()}

    async def _restart(self, index: int, start: dict[str, Any], first: Frames) -> None:
        if index in self._sessions:
            await self._sessions[index].reset(**start)
        else:
            opening = self._client._client.open("play", model=self._playable.model, prompt=self._prompt, **start)
            self._sessions[index] = await opening
        self._chunks[index] = first[None]
        self._steps[index] = 0
        self._has_ended[index] = False
        self._needs_reset[index] = False

    async def _advance(self, index: int, inputs: dict[str, Any]) -> None:
        try:
            chunk = await self._sessions[index].step(**inputs)
        except ServiceError as error:
            raise ServiceError(error.code, f"in environment {index}: {error.message}", error.field) from error
        assert chunk.frames is not None, "play always gives frames"
        self._chunks[index] = chunk.frames
        self._steps[index] += 1

    def _take_over_sessions(self, needed: _Flags) -> None:
        """A forked process goes on in forks of the sessions that it needs, and leaves its parent's alone."""
        indices = np.flatnonzero(needed).tolist()
        if self._needs_reset[needed].any() or not self._sessions.keys() >= set(indices):
            raise gymnasium.error.ResetNeeded("call reset() first")
        if self._pid != os.getpid():
            forks = self._client._together([take_over(self._sessions[index]) for index in indices])
            self._sessions = dict(zip(indices, forks, strict=True))
            self._pid = os.getpid()

    def _observations(self) -> Frames:
        return np.stack([chunk[-1] for chunk in self._chunks])

    def _for_each(self, name: str, values: Any, dtype: type) -> NDArray[Any]:
        array: NDArray[Any] = np.asarray(values, dtype)
        if array.shape != (self.num_envs,):
            raise ValueError(
                f"{name}: expected a value for each of the {self.num_envs} environments; got {array.shape}"
            )
        return array
