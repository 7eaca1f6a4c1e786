"""Remote play sessions as Gymnasium environments."""

import os
from typing import Any

import gymnasium
from numpy.typing import ArrayLike

from worldsvc.client.blocking import Client, Session
from worldsvc.client.decoding import Frames
from worldsvc.client.playable import Playable, Start, take_over
from worldsvc.client.vector_env import RemoteVectorEnv

__all__ = ["RemoteEnv", "RemoteVectorEnv"]


class RemoteEnv(gymnasium.Env[Frames, ArrayLike]):
    """One step is one chunk, and the observation is its last frame; `info` has its `frames`.

    `start` is the first frame, or a function that draws one from a random generator. An action has the shape of the
    model's `actions`; a single row is held for the whole chunk. A world model knows no reward and no end, so wrap this
    to add them.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, client: Client, start: Start, model: str | None = None, render_mode: str | None = None) -> None:
        self._client = client
        self._playable = Playable(client, model, start)
        self.render_mode = render_mode
        self.action_space = self._playable.action_space
        self.observation_space = self._playable.observation_space
        self._session: Session | None = None
        self._pid = os.getpid()  # Of the process whose session that is.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Frames, dict[str, Any]]:
        super().reset(seed=seed)
        start, self._frame = self._playable.draw_start(self.np_random)
        if self._session is None or self._pid != os.getpid():
            self._session = self._client.open("play", model=self._playable.model, **start)
            self._pid = os.getpid()
        else:
            self._session.reset(**start)
        return self._frame, {}

    def step(self, action: ArrayLike) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        if self._session is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        if self._pid != os.getpid():  # A forked process goes on in a forked session.
            loop = self._client._loop
            self._session = Session(loop, loop.run(take_over(self._session._session)))
            self._pid = os.getpid()
        chunk = self._session.step(**self._playable.inputs(action))
        assert chunk.frames is not None, "play always gives frames"
        self._frame = chunk.frames[-1].copy()
        return self._frame, 0.0, False, False, {"frames": chunk.frames}

    def render(self) -> Frames:
        return self._frame

    def close(self) -> None:
        if self._session is not None and self._pid == os.getpid():
            self._session.close()
        self._session = None
