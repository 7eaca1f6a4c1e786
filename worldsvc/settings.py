"""The server's settings, read in one place: defaults, then a TOML file, then WORLDSVC_* variables, then flags."""

import logging
import math
import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator

from worldsvc.protocol.errors import StartupError, one_line
from worldsvc.protocol.parsing import parse, suggestion
from worldsvc.protocol.sizes import parse_bytes

log = logging.getLogger(__name__)
_PREFIX = "WORLDSVC_"


def _words(value: object) -> object:
    """In a variable, a list is written as words, quoted as in a shell."""
    return shlex.split(value) if isinstance(value, str) else value


def _pairs(value: object) -> object:
    """KEY=VALUE words from flags or a variable, or a table from TOML."""
    if isinstance(value, Mapping):
        return {key: ",".join(map(str, item)) if isinstance(item, list) else str(item) for key, item in value.items()}
    if not isinstance(words := _words(value), list | tuple):
        return value
    pairs = [str(word).partition("=") for word in words]
    for key, equals, _ in pairs:
        if not equals:
            raise ValueError(f"expected KEY=VALUE; got {key!r}")
    return {key.strip(): text.strip() for key, _, text in pairs}


def _sizes(value: object) -> object:
    """DEVICE=SIZE pairs, with each size in bytes."""
    words = value
    if isinstance(value, str):  # As in "cpu=4 GiB disk=8GiB", only a space before DEVICE= starts a new pair.
        unquoted = re.sub("[\"']", "", value).strip()
        words = re.split(r"\s+(?=\S+=)", unquoted)
    if isinstance(words, list | tuple) and not all("=" in str(word) for word in words):
        raise ValueError("expected DEVICE=SIZE, such as cpu=4GiB")
    pairs = _pairs(words)
    return {device: parse_bytes(size) for device, size in pairs.items()} if isinstance(pairs, dict) else pairs


def _keys(value: object) -> object:
    """Keys are separated by spaces alone, because a key may contain quotes."""
    return value.split() if isinstance(value, str) else value


# Path.expanduser raises for an unknown ~user, where os.path.expanduser leaves the path as it is.
_Path = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111
_Key = Annotated[str, Field(pattern=r"^\S+$")]
ParallelMode = Literal["guidance", "ulysses", "ring", "tensor", "fsdp"]


class Settings(BaseModel, frozen=True, extra="forbid"):
    models: Annotated[list[str], BeforeValidator(_words)] = ["tabletop"]
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    device: str = "auto"
    workers: int | None = Field(default=None, ge=1, le=1024)
    parallel: Annotated[dict[ParallelMode, Annotated[int, Field(ge=2, le=1024)]], BeforeValidator(_pairs)] = {}
    ray_address: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    option: Annotated[dict[str, str], BeforeValidator(_pairs)] = {}
    robot_reply: Literal["array", "map"] = "array"
    max_sessions: int = Field(default=4096, ge=1)
    state_dir: _Path | None = None
    max_sessions_per_key: int = Field(default=1024, ge=1)
    max_connections: int = Field(default=4096, ge=1)
    memory_budget: Annotated[dict[str, int], BeforeValidator(_sizes)] = {}
    persist: bool = True
    durability: Literal["grouped", "strict"] = "grouped"
    session_ttl: float = Field(default=3600, gt=0, allow_inf_nan=False)
    hang_timeout: float = Field(default=120, gt=0, allow_inf_nan=False)
    api_key: Annotated[list[_Key], BeforeValidator(_keys)] = Field(default=[], repr=False)
    admin_key: _Key | None = Field(default=None, repr=False)
    allow_unauthenticated: bool = False
    allow_origin: Annotated[list[str], BeforeValidator(_words)] = []
    tls_cert: _Path | None = None
    tls_key: _Path | None = None
    max_jobs: int = Field(default=32, ge=1)
    job_ttl: float = Field(default=86400, gt=0, allow_inf_nan=False)
    image_host: Annotated[list[str], BeforeValidator(_words)] = []
    device_reduction: bool = True
    max_batch: int = Field(default=16, ge=1)
    compile: bool | None = None  # None: on a GPU only.
    cuda_graphs: bool = False
    fp8: bool = False
    decode_on: str | None = None  # `stream`, or a device.
    offload: Literal["auto", "none", "components", "text-encoder", "layers"] = "auto"
    offload_to: Literal["host", "disk"] = "host"
    prefetch: int = Field(default=1, ge=0)
    lora_dir: _Path | None = None
    lora: Annotated[list[str], BeforeValidator(_words)] = []
    perf_log: _Path | None = None
    log_format: Literal["text", "json"] = "text"

    @property
    def degree(self) -> int:
        """How many devices one worker has."""
        return math.prod(self.parallel.values())

    @property
    def moves_transformer(self) -> bool:
        return self.offload in ("components", "layers")

    @property
    def asks_for_offload(self) -> bool:
        return self.offload not in ("auto", "none")

    def compiles_on(self, device_type: str) -> bool:
        return device_type == "cuda" if self.compile is None else self.compile

    @field_validator("decode_on")
    @classmethod
    def _place_to_decode(cls, place: str | None) -> str | None:
        if place is not None and not re.fullmatch(r"stream|cpu|cuda:\d+", place):
            raise ValueError("expected stream, or a device such as cuda:1")
        return place

    @field_validator("parallel")
    @classmethod
    def _modes_that_combine(cls, modes: dict[str, int]) -> dict[str, int]:
        if len(modes.keys() - {"guidance"}) > 1:
            raise ValueError("give one mode, or guidance and one other")
        if modes.get("guidance", 2) != 2:
            raise ValueError("guidance has two branches, so its degree can only be 2")
        return modes


def read_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """A flag that is None or empty counts as not given. Tables such as `option` are merged key by key."""
    if config is None and f"{_PREFIX}CONFIG" in os.environ:
        config = Path(os.environ[f"{_PREFIX}CONFIG"])
    variables = {name: os.environ.get(_PREFIX + name.upper()) for name in Settings.model_fields}
    layers = {str(config): _read_toml(config), f"a {_PREFIX}* variable": variables, "the command line": flags}
    merged: dict[str, Any] = {}
    for origin, layer in layers.items():
        given = {name: value for name, value in layer.items() if _is_given(name, value)}
        for name, value in parse(Settings, given, origin).model_dump(exclude_unset=True).items():
            merges_by_key = isinstance(value, dict) and name != "parallel"
            merged[name] = merged.get(name, {}) | value if merges_by_key else value
    settings = Settings.model_validate(merged)
    _check_combinations(settings)
    _check_addresses(settings)
    _warn_of_mistyped_variables()
    return settings


def _is_given(name: str, value: object) -> bool:
    if value == "":  # An empty key must be refused: dropping it would leave the server open.
        return name.endswith("_key")
    return value not in (None, [], ())


def _check_combinations(settings: Settings) -> None:
    accelerated = settings.fp8 or settings.cuda_graphs or settings.compile
    if settings.parallel and settings.asks_for_offload:
        raise StartupError("--parallel cannot go with --offload")
    if settings.parallel and settings.lora:
        raise StartupError("--parallel cannot go with --lora: only the first rank would apply it")
    if "tensor" in settings.parallel and settings.cuda_graphs:
        raise StartupError("--parallel tensor cannot go with --cuda-graphs: its ranks add up sums inside each graph")
    if accelerated and settings.moves_transformer:
        raise StartupError(f"--offload {settings.offload} cannot go with --fp8, --cuda-graphs or --compile")
    if settings.decode_on and settings.moves_transformer:
        raise StartupError(f"--offload {settings.offload} cannot go with --decode-on: it runs one network at a time")
    if settings.decode_on not in (None, "stream") and settings.ray_address:
        raise StartupError("--decode-on DEVICE cannot go with Ray, which shows each worker only its own card")
    if settings.durability == "strict" and not settings.persist:
        raise StartupError("--durability strict cannot go with --no-persist, which writes no journal")
    if settings.tls_key and not settings.tls_cert:
        raise StartupError("--tls-key needs --tls-cert")


def _check_addresses(settings: Settings) -> None:
    """Both lists are compared as text, so an entry in another form would never match."""
    for host in settings.image_host:
        if "/" in host or "*" in host:
            raise StartupError(f"--image-host {host}: expected HOST or HOST:PORT, such as images.example.org")
    for origin in settings.allow_origin:
        if origin != "null" and not re.fullmatch(r"[\w+.-]+://[^/*]+/*", origin):  # A local file's page sends `null`.
            raise StartupError(f"--allow-origin {origin}: expected a scheme and a host, such as https://example.org")


def _warn_of_mistyped_variables() -> None:
    """An unknown variable is not refused, because other programs may set WORLDSVC_* names too."""
    known = [name.upper() for name in (*Settings.model_fields, "config")]
    for name in (each.removeprefix(_PREFIX) for each in os.environ if each.startswith(_PREFIX)):
        if name not in known and (hint := suggestion(name.upper(), known, _PREFIX)):
            log.warning("%s%s is ignored%s", _PREFIX, name, hint)


def _read_toml(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise StartupError(f"cannot read {path}: save it as UTF-8, which TOML requires") from error
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    return {key.replace("-", "_"): value for key, value in table.items()}
