"""Reading a request's fields, from a form or from JSON."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from worldsvc.protocol.codec import MAX_MESSAGE_BYTES
from worldsvc.protocol.errors import Code, ServiceError, one_line
from worldsvc.protocol.parsing import read_json
from worldsvc.slices import T

EDITED_FIELDS = ("image", "images", "url")
_MOST_FIELDS = 128
_INTAKE = ThreadPoolExecutor(4, "intake")


async def in_background(function: Callable[..., T], *arguments: object) -> T:
    """On threads of their own, so that slow uploads cannot take those on which live steps are validated."""
    return await asyncio.get_running_loop().run_in_executor(_INTAKE, function, *arguments)


def limited(request: Request, limit: int = MAX_MESSAGE_BYTES) -> Request:
    """The same request, whose body is refused as soon as it is known to be too long."""
    too_long = ServiceError(Code.TOO_LARGE, f"a request may have at most {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_long
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ServiceError(Code.BAD_MESSAGE, "the client hung up before the end of its request")
        if (received := received + len(message.get("body", b""))) > limit:
            raise too_long
        return message

    return Request(request.scope, receive)


async def read_fields(request: Request) -> dict[str, Any]:
    """Files come as bytes. A form's empty fields, which browsers send, count as absent."""
    request, kind = limited(request), request.headers.get("content-type", "").partition(";")[0].strip().lower()
    fields: dict[str, Any] = {}
    try:
        if kind == "multipart/form-data":
            pairs = await _parts(request)
        # curl calls whatever it is given a form.
        elif kind == "application/x-www-form-urlencoded" and not (await request.body()).lstrip().startswith(b"{"):
            pairs = [*parse_qsl((await request.body()).decode(), True, errors="strict", max_num_fields=_MOST_FIELDS)]
        elif isinstance(fields := read_json(await request.body() or b"{}"), dict):
            return fields
        else:
            raise ValueError("it is not an object")
    except (ValueError, HTTPException) as error:
        raise ServiceError(Code.BAD_MESSAGE, f"the body must be a form or a JSON object: {one_line(error)}") from error
    for name, value in pairs:
        if value != "" or name == "prompt":
            _add_field(fields, name, value)
    return fields


async def _parts(request: Request) -> list[tuple[str, bytes | str]]:
    async with request.form(max_files=_MOST_FIELDS, max_fields=_MOST_FIELDS, max_part_size=MAX_MESSAGE_BYTES) as form:
        return [
            (name, await value.read() if isinstance(value, UploadFile) else value)
            for name, value in form.multi_items()
            if not isinstance(value, UploadFile) or value.filename or value.size
        ]


def _add_field(fields: dict[str, Any], name: str, value: bytes | str) -> None:
    """The SDK writes a list as `name[]`, a map as `name[key]`, and a list of maps as `name[][key]`."""
    if name.removesuffix("[]") in EDITED_FIELDS:
        fields.setdefault(name.removesuffix("[]"), []).append(value)
    elif (match := re.fullmatch(r"lora(\[\])?\[(\w+)\]", name)) and isinstance(fields.setdefault("lora", [{}]), list):
        if match[2] in fields["lora"][-1]:
            fields["lora"].append({})
        fields["lora"][-1][match[2]] = value
    else:
        fields[name] = value
