"""Session state, and the count of the bytes that it keeps alive."""

from worldsvc.state.accounting import device_bytes
from worldsvc.state.buffers import LatentBuffer
from worldsvc.state.manager import SessionStateManager
from worldsvc.state.session import SessionState

__all__ = ["LatentBuffer", "SessionState", "SessionStateManager", "device_bytes"]
