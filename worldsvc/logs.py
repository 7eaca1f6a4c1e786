"""One log format for the server and its workers: plain lines, or JSON."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

# The id that the client gave to the request that is being worked on.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_FIELDS = ("event", "session", "owner", "model", "reason")  # What a line may have in its `extra`.
_LIBRARIES = ("huggingface_hub", "transformers", "diffusers")  # They have handlers of their own.


@contextlib.contextmanager
def working_on(request: str | None) -> Iterator[None]:
    token = request_id.set(request)
    try:
        yield
    finally:
        request_id.reset(token)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainLines("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("worldsvc").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").propagate = False  # It prints its own warnings.
    # transformers imports torchao if it is there, which warns of parts that FP8 does not need, and makes torch warn.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())


def log_as_json() -> None:
    """Python's warnings, uncaught errors and the libraries' own lines too."""
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logging.getLogger(__name__).critical("uncaught error", exc_info=error)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonLines())
    for library in _LIBRARIES:  # Each adds its handler when it is imported, which may be later.
        logging.getLogger(library).addHandler(_Reformatting(library))


class _PlainLines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        return line if request_id.get() is None else f"{line} (request {request_id.get()!r})"


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **{name: getattr(record, name, None) for name in _FIELDS},
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in entry.items() if value is not None})


class _Reformatting(logging.NullHandler):
    """It sees a library's line before the library's own handler does, and gives that one our format."""

    def __init__(self, library: str) -> None:
        super().__init__()
        self._logger = logging.getLogger(library)
        self.handle(logging.makeLogRecord({}))

    def handle(self, record: logging.LogRecord) -> bool:
        for handler in self._logger.handlers:
            handler.setFormatter(_JsonLines())
        return True
