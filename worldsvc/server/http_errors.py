"""Errors over HTTP, in OpenAI's form."""

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.server.request_ids import note_refusal

_STATUS: dict[str, int] = {
    Code.BAD_MESSAGE: 400,
    Code.BAD_INPUT: 400,
    Code.UNSUPPORTED: 400,
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.UNKNOWN_MODEL: 404,
    Code.UNKNOWN_SESSION: 404,
    Code.UNKNOWN_JOB: 404,
    Code.UNKNOWN_KEY: 404,
    Code.NOT_READY: 404,
    Code.IN_USE: 409,
    Code.CANCELLED: 409,
    Code.SESSION_EXISTS: 409,
    Code.MODEL_MISMATCH: 409,
    Code.SESSION_EXPIRED: 410,
    Code.SESSION_LOST: 410,
    Code.TOO_LARGE: 413,
    Code.SESSION_DAMAGED: 422,
    Code.UNSUPPORTED_VERSION: 422,
    Code.JOB_FAILED: 422,
    Code.TOO_MANY_SESSIONS: 429,
    Code.QUEUE_FULL: 429,
    Code.UNAVAILABLE: 503,
    Code.OVER_BUDGET: 507,
    Code.STORAGE: 507,
}
_RETRY_AFTER_S = 5


def error_response(connection: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status = error.status_code
        error = ServiceError("unknown_route", error.detail)
    else:
        assert isinstance(error, ServiceError)
        status = _STATUS.get(error.code, 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    body |= note_refusal(connection.app.state.engine, error)
    # Without `x-should-retry`, OpenAI's SDK sends a failed request twice more, and the job would run each time.
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if status in (429, 503) else {"x-should-retry": "false"}
    detail = {"detail": error.message} if "_lora" in connection.url.path else {}  # Where SGLang's clients look.
    return JSONResponse({"error": body} | detail, status, headers)
