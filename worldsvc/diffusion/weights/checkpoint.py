"""A checkpoint's weight files, and the tensors in them."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import torch
from torch import nn

from worldsvc.diffusion.weights import loading
from worldsvc.diffusion.weights.loading import Locate, Stored
from worldsvc.diffusion.weights.scales import with_scales_applied
from worldsvc.protocol.errors import StartupError
from worldsvc.protocol.parsing import Parsed, parse
from worldsvc.repository import Repository, fingerprint_of, read_document

_INDEX = re.compile(r"\.index(\.\w+)?\.json$")  # A variant, such as fp16, has its name before the ending.
_TRAINING_WRAPPERS = {r"_fsdp_wrapped_module\.": "", r"^(base_model\.)?model\.": "", r"^diffusion_model\.": ""}


class Weights(dict[str, Stored]):
    """Tensors by name. Only their shapes are known, and each is read when it is loaded into a network."""

    @classmethod
    def open(cls, repository: Repository, name: str) -> "Weights":
        """Download a `.pt`, `.pth` or `.safetensors` file, or the shards that `name`.index.json lists."""
        if name.endswith(".safetensors"):
            return cls(with_scales_applied(loading.list_safetensors(repository, name)))
        return cls(with_scales_applied(loading.list_torch(repository.file(name))))

    def shape(self, name: str) -> tuple[int, ...]:
        return loading.shape_of(self, name)

    def layer_numbers(self, before: str, after: str = "") -> list[int]:
        """Each n for which a name starts with `before`.n.`after`."""
        pattern = re.compile(rf"{re.escape(before)}\.(\d+)\.{re.escape(after)}")
        return sorted({int(match[1]) for match in map(pattern.match, self) if match})

    def with_lora_merged(self, alpha: float | None = None, rank: int | None = None) -> "Weights":
        """Merge each pair of PEFT's `lora_A` and `lora_B` into its layer. Both numbers default to the pair's rank."""
        return Weights(loading.merge_lora(self, alpha, rank))

    def load_into(
        self, network: nn.Module, device: torch.device, dtype: torch.dtype, locate: Locate = lambda name, shape: name
    ) -> set[str]:
        """Fill a network that was built on the meta device. Returns the names of the tensors that were used.

        `locate` takes a parameter's name and shape, and returns its tensor's name or a `Source`. Once all
        networks are filled, give the used names to `refuse_unused`.
        """
        return loading.load(network, self, locate, device, dtype)

    def load_strictly(
        self,
        network: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        rename: Callable[[str], str] = str,
        ignored: Collection[str] = (),
    ) -> None:
        """`load_into`, after `refuse_unused`. `ignored` has the names or patterns of the harmless tensors."""
        self.refuse_unused({rename(name) for name, _ in network.named_parameters()}, ignored)
        self.load_into(network, device, dtype, lambda name, shape: rename(name))

    def refuse_unused(self, used: Collection[str], harmless: Collection[str] = ()) -> None:
        """Leaving out a tensor would change the result without a word. `harmless` may hold patterns with `*`."""
        patterns = [each for each in harmless if "*" in each]
        for name in sorted(self.keys() - used - set(harmless)):
            if not any(fnmatchcase(name, pattern) for pattern in patterns):
                raise StartupError(f"the tensor {name} in {self[name].file} has no place in this model")


class CheckpointFile:
    """One file, which may not be downloaded yet. A name that ends in `.index.json` stands for the shards it lists.

    `containers` are the keys that a `.pt` file's tensors may be under.
    """

    def __init__(self, repository: Repository, name: str, containers: Sequence[str] = ()) -> None:
        self.repository = repository
        self.name = name
        self._containers = containers

    def fetch(self) -> Path:
        path = self.repository.file(self.name)
        for part in self._parts():
            if part != self.name:
                self.repository.file(part)
        return path

    def weights(self) -> Weights:
        """Its tensors, without the prefixes that training wrappers add. Empty if the file is not downloaded yet."""
        listed: dict[str, Stored] = {}
        for part in self._parts():
            if (path := self.repository.on_disk(part)) is None:
                return Weights()
            is_safetensors = part.endswith(".safetensors")
            listed |= loading.list_shard(path) if is_safetensors else loading.list_torch(path, self._containers)
        weights = Weights()
        for name, stored in with_scales_applied(listed).items():
            if weights.setdefault(loading.renamed(name, _TRAINING_WRAPPERS), stored) is not stored:
                raise StartupError(f"{stored.file} has the tensor {name} twice, under different prefixes")
        return weights

    def load_into(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Download the file, and fill a network on the meta device whose parameters have the same names."""
        self.fetch()
        self.weights().load_strictly(network, device, dtype)

    def could_hold(self, network: nn.Module) -> bool:
        """False if the file on the hub has less than a byte for each parameter. Nothing is downloaded."""
        is_unknown = _INDEX.search(self.name) or self.repository.on_disk(self.name)
        size = None if is_unknown else self.repository.size_on_hub(self.name)
        return size is None or size >= sum(each.numel() for each in network.parameters())

    def read_settings(self, schema: type[Parsed], name: str) -> Parsed:
        """An optional JSON or YAML file, beside this one or at the repository's top. It is never downloaded."""
        beside = str(PurePosixPath(self.name).with_name(name))
        path = self.repository.on_disk(beside) or self.repository.on_disk(name)
        if path is None or not path.read_bytes().strip():  # Some repositories have a blank one, to count downloads.
            return schema()
        return parse(schema, read_document(path), str(path))

    @staticmethod
    def fingerprint(files: Iterable["CheckpointFile"]) -> str:
        """A digest of these files' contents, wherever they are."""
        parts = [(file.repository, part) for file in files for part in file._parts()]
        return fingerprint_of(repository.on_disk(part) or repository.file(part) for repository, part in parts)

    def _parts(self) -> list[str]:
        """The files that hold the tensors. An index that is not downloaded yet stands for its shards."""
        index = self.repository.on_disk(self.name) if _INDEX.search(self.name) else None
        return [self.name] if index is None else loading.shard_names(self.repository, self.name, read_document(index))
