"""Pydantic's findings, as one line each."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from worldsvc.protocol.errors import StartupError

Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(schema: type[Parsed], data: object, origin: str) -> Parsed:
    """Validate a configuration, or stop with one line that names the origin and the key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise StartupError(f"{origin}: {first_problem(error)}") from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(str(part)[:80] for part in problem["loc"])
    message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
