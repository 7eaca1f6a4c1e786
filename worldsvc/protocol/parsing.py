"""Reading and validating what people write, with each finding as one line."""

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from worldsvc.protocol.codec import MAX_VALUES
from worldsvc.protocol.errors import Code, ServiceError, StartupError, bad_input

Parsed = TypeVar("Parsed", bound=BaseModel)


def read_json(text: str | bytes) -> Any:
    """Raises ValueError. A value takes far more memory than its text, so they are counted first, by their commas."""
    data = text.encode() if isinstance(text, str) else text
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"it holds more than {MAX_VALUES} values")
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def suggestion(mistyped: str, names: Iterable[str], prefix: str = "") -> str:
    """The end of a message, or nothing if no name is near. A prefix that all names share is shown, not compared."""
    nearest = difflib.get_close_matches(mistyped, list(names), 1, 0.7)
    return f"; did you mean {prefix}{nearest[0]}?" if nearest else ""


def parse(schema: type[Parsed], data: object, origin: str) -> Parsed:
    """Validate a configuration, or stop with one line that names the origin and the key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        hint = suggestion(str(first["loc"][0]), schema.model_fields) if first["type"] == "extra_forbidden" else ""
        raise StartupError(f"{origin}: {first_problem(error)}{hint}") from error


def parse_input(schema: type[Parsed], fields: Mapping[str, object]) -> Parsed:
    """Validate a client's fields, or refuse them by name. A null counts as absent."""
    try:
        return schema.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])[:80].partition("[")[0] if problem["loc"] else "body"
        if problem["type"] == "extra_forbidden":
            raise ServiceError(Code.UNSUPPORTED, f"{name}: this parameter is not supported", name) from error
        message = problem["msg"].removeprefix("Value error, ")
        raise bad_input(name, message[0].lower() + message[1:]) from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(str(part)[:80] for part in problem["loc"])
    message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
