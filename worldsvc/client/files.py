"""The requests that go over HTTP: exports, imports and the list of sessions."""

import contextlib
import io
import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, BinaryIO

from worldsvc.protocol.addresses import opener_for
from worldsvc.protocol.errors import Code, ServiceError


def _transfer(
    url: str, headers: dict[str, str], body: Path | None, answer: BinaryIO, timeout: float | None = None
) -> None:
    """A GET, or a POST of the file `body`. A file may be large, so `timeout` limits each silence and not the whole."""
    with contextlib.ExitStack() as stack:
        data = None if body is None else stack.enter_context(body.open("rb"))
        request = urllib.request.Request(
            url, data, headers | ({"Content-Length": str(body.stat().st_size)} if body else {})
        )
        try:
            response = stack.enter_context(opener_for(url).open(request, timeout=timeout))
            shutil.copyfileobj(response, answer)
        except urllib.error.HTTPError as error:
            raise refusal(error.read()) from error
        except urllib.error.URLError as error:
            if isinstance(error.reason, TimeoutError):
                raise error.reason from None
            raise ConnectionError(f"cannot reach {url}: {error.reason}") from error
        if response.length:  # When it is read in parts, an answer that breaks off raises nothing.
            raise ConnectionError(f"the answer from {url} broke off, {response.length} bytes before its end")


def fetch_json(url: str, headers: dict[str, str], body: Path | None, timeout: float | None) -> Any:
    answer = io.BytesIO()
    _transfer(url, headers, body, answer, timeout)
    return json.loads(answer.getvalue())


def download(url: str, headers: dict[str, str], file: Path, timeout: float | None = None) -> None:
    """The file appears only once it is whole."""
    partial = file.with_name(f"{file.name}.partial")
    try:
        with partial.open("wb") as answer:
            _transfer(url, headers, None, answer, timeout)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def refusal(body: bytes) -> ServiceError:
    """The error in an HTTP reply, which a proxy may have written."""
    try:
        error = json.loads(body)["error"]
        return ServiceError(error["code"], error["message"], error["param"])
    except (ValueError, KeyError, TypeError):
        return ServiceError(Code.UNAVAILABLE, f"the request was refused: {body[:200]!r}")
