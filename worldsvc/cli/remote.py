"""Asking a running server, as its admin."""

import contextlib
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from worldsvc.protocol.addresses import opener_for
from worldsvc.protocol.errors import StartupError, one_line
from worldsvc.settings import read_settings


@dataclass(frozen=True)
class Remote:
    url: str
    key: str | None

    @classmethod
    def from_flags(
        cls, url: str | None, host: str | None, port: int | None, admin_key: str | None, config: Path | None
    ) -> Self:
        """What is not given is read as the server reads it."""
        settings = read_settings({"host": host, "port": port, "admin_key": admin_key}, config)
        scheme = "https" if settings.tls_cert else "http"
        return cls(url or f"{scheme}://{settings.host}:{settings.port}", settings.admin_key)

    def ask(self, method: str, path: str, body: object = None, timeout: float | None = 10) -> Any:
        url = self.url
        address = url.replace("ws", "http", 1) if url.startswith("ws") else url if "://" in url else f"http://{url}"
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(address.rstrip("/") + path, data, headers, method=method)
            with opener_for(address).open(request, timeout=timeout) as response:
                return json.load(response)
        except (OSError, ValueError) as error:
            failed = f"cannot read {path} from {url}" if method == "GET" else f"{method} {path} at {url} failed"
            raise StartupError(f"{failed}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # A proxy's answer has another form.
            return f"{json.load(error)['error']['message']} ({error.code} {error.reason})"
    return one_line(error)
