"""LoRAs as a client names them, and as a job applies them."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, Field

MAX_LORAS = 16
PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"

Name = Annotated[str, Field(min_length=1, max_length=256)]
Strength = Annotated[float, Field(ge=-100, le=100)]
Alpha = Annotated[float, Field(gt=0, le=1e6)]
Target = Literal["all", "transformer", "transformer_2"]


class LoraChoice(BaseModel, extra="forbid", allow_inf_nan=False):
    """The aliases are vLLM-Omni's."""

    name: Name | None = Field(
        default=None,
        validation_alias=AliasChoices("name", "lora_name", "adapter"),
        description="Without a path, the nickname of one that has been set.",
    )
    path: Name | None = Field(
        default=None,
        validation_alias=AliasChoices("path", "local_path", "lora_path", "lora_local_path"),
        description="A file or a folder inside --lora-dir. An administrator may give a hub id.",
    )
    scale: Strength = Field(default=1, validation_alias=AliasChoices("scale", "lora_scale"))
    int_id: int | None = Field(
        default=None,
        validation_alias=AliasChoices("int_id", "lora_int_id"),
        description="vLLM-Omni's key for its cache. It has no effect on the result.",
    )
    target: Target = "all"
    alpha: Alpha | None = Field(default=None, description="Default: the file's, or else its rank.")


class LoraUse(BaseModel, frozen=True):
    name: str
    file: str  # On the server. It is never shown to a client.
    strength: float
    target: str
    alpha: float | None = None
