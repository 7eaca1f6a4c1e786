"""The sessions of one worker."""

from worldsvc.state.accounting import device_bytes
from worldsvc.state.session import SessionState


class SessionStateManager:
    """Holds sessions by id. It never evicts one: a session ends only through `drop_session`."""

    def __init__(self) -> None:
        self._sessions: dict[str, SessionState] = {}

    def get_or_create_session(self, session_id: str) -> SessionState:
        if session_id not in self._sessions:
            self._sessions[session_id] = SessionState()
        return self._sessions[session_id]

    def drop_session(self, session_id: str) -> bool:
        """Free a session's state, even if someone still holds its `SessionState`. Says whether there was one."""
        session = self._sessions.pop(session_id, None)
        if session is not None:
            session.clear()
        return session is not None

    def stats(self) -> dict[str, int]:
        """`sessions`, `total_nbytes`, and `nbytes:<device>` for each device in use. Shared storage counts once."""
        by_device = device_bytes(list(self._sessions.values()))
        return {
            "sessions": len(self._sessions),
            "total_nbytes": sum(by_device.values()),
            **{f"nbytes:{device}": nbytes for device, nbytes in by_device.items()},
        }

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions
