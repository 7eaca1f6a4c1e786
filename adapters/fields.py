"""Inputs and options that several families have."""

from pydantic import BeforeValidator

from worldsvc.sdk import Field

PROMPT = Field(kind="text", about="the task")
RETURN_FRAMES = Field(kind="flag", about="also decode and return the predicted frames")

COMMA_SEPARATED = BeforeValidator(lambda text: text.split(",") if isinstance(text, str) else text)
