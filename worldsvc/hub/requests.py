"""Asking the hub again if that may help, and saying in one line what went wrong."""

import logging
import time
from collections.abc import Callable

from huggingface_hub import errors

from worldsvc.protocol.errors import StartupError, one_line
from worldsvc.slices import T

log = logging.getLogger(__name__)

_PAUSES_S = (1, 2, 4)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def ask_hub(request: Callable[[], T], hub_id: str, wanted: str) -> T:
    """`wanted` names what is asked for, such as a file."""
    pauses = iter(_PAUSES_S)
    while True:
        try:
            return request()
        except Exception as error:  # Those of the hub's HTTP library, which varies by version.
            # When the hub fails, its library looks in the cache, and then reports only that the file is not there.
            hides_cause = isinstance(error, errors.LocalEntryNotFoundError)
            cause = error.__cause__ if hides_cause and error.__cause__ else error
            problem = _describe(cause, hub_id, wanted)
            pause = next(pauses, None)
            if pause is None or not _may_pass(cause):
                raise StartupError(problem) from error
        log.warning("%s; trying again in %d s", problem, pause)
        time.sleep(pause)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in _PASSING_STATUSES
    is_local = isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError)
    return not is_local and not isinstance(error, ValueError)


def _describe(error: BaseException, hub_id: str, wanted: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated: accept its terms, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{hub_id} is not a folder, and the hub has no such model; for a private one, run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{hub_id} has no such branch, tag or commit, so its {wanted} cannot be fetched"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        hint = "; check that HF_TOKEN may read it" if status in (401, 403) else ""
        return f"the hub answered {status} {error.response.reason_phrase} for {wanted} of {hub_id}{hint}"
    return f"{wanted} of {hub_id} cannot be fetched: {one_line(error, 200) or type(error).__name__}"
