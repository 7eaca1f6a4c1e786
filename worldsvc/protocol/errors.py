"""The errors that users see. Their messages name the cause and carry no traceback."""

import logging
from enum import Enum


class Code(str, Enum):
    """Stable names for what went wrong."""

    __str__ = str.__str__  # As in a StrEnum, which Python 3.10 lacks.

    BAD_MESSAGE = "bad_message"
    BAD_INPUT = "bad_input"
    UNKNOWN_MODEL = "unknown_model"
    UNKNOWN_MODE = "unknown_mode"
    UNKNOWN_SESSION = "unknown_session"
    OUT_OF_ORDER = "step_out_of_order"
    STREAMING = "streaming"
    NOT_STREAMING = "not_streaming"
    UNSUPPORTED_VERSION = "unsupported_version"
    UNSUPPORTED = "unsupported_parameter"
    TOO_LARGE = "too_large"
    UNKNOWN_JOB = "unknown_video"
    NOT_READY = "not_ready"
    JOB_FAILED = "job_failed"
    QUEUE_FULL = "queue_full"
    STORAGE = "storage_error"
    UNKNOWN_MARK = "unknown_mark"
    OVER_BUDGET = "over_budget"
    OVER_CAPACITY = "over_capacity"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    MODEL_MISMATCH = "model_mismatch"
    SESSION_EXISTS = "session_exists"
    SESSION_EXPIRED = "session_expired"
    SESSION_DAMAGED = "session_damaged"
    SESSION_LOST = "session_lost"
    TOO_MANY_SESSIONS = "too_many_sessions"
    OUT_OF_MEMORY = "out_of_memory"
    IN_USE = "in_use"
    UNKNOWN_KEY = "unknown_key"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class ServiceError(Exception):
    """A request was refused or failed. `field` names the input at fault, where there is one."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.field = field

    def as_map(self) -> dict[str, str | None]:
        return {"code": str(self.code), "message": self.message, "field": self.field}


class StartupError(Exception):
    """A checkpoint or a setting keeps a command from starting. The message is one line."""


def as_service_error(error: Exception) -> ServiceError:
    """What a client is told of any error. A bug goes to the log, and must not take other sessions with it."""
    if isinstance(error, ServiceError):
        return error
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ServiceError(Code.INTERNAL, "the request failed; the server's log has the cause")


def bad_input(field: str, problem: str) -> ServiceError:
    return ServiceError(Code.BAD_INPUT, f"{field}: {problem}", field)


def brief(value: object, limit: int = 80) -> str:
    """A user's value as it may be quoted in a message or a log: escaped, and cut short."""
    text = repr(value[: limit + 1] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def one_line(error: BaseException, limit: int = 300) -> str:
    return " ".join(str(error).split())[:limit] or type(error).__name__
