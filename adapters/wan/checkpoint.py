"""A Wan checkpoint in any layout, with the options that say how to run it."""

from pathlib import Path

import torch

from worldsvc.adapters.wan.config import Architecture, Options, WanConfig
from worldsvc.adapters.wan.layouts.diffusers_folder import DiffusersFile, DiffusersFolder, stored_names
from worldsvc.adapters.wan.layouts.release_folder import ReleaseFolder
from worldsvc.adapters.wan.layouts.single_file import SingleFile
from worldsvc.adapters.wan.networks import Networks
from worldsvc.adapters.wan.releases import recognise_release
from worldsvc.adapters.wan.schedules import (
    FASTWAN_SHIFT,
    FASTWAN_TIMESTEPS,
    TURBOWAN_I2V_TIMESTEPS,
    TURBOWAN_TIMESTEPS,
    Sampler,
)
from worldsvc.sdk import CheckpointFile, Repository, StartupError

_SPARSE_GATE = ".to_gate_compress."  # FastVideo's video sparse attention mixes its two branches with it.


class WanCheckpoint:
    def __init__(self, repository: Repository, options: Options) -> None:
        self._repository = repository
        self._options = options
        self.folder = _open_folder(_base_of(repository, options))

    @staticmethod
    def recognises(repository: Repository) -> bool:
        if DiffusersFolder.recognises(repository):
            return why_stock_pipeline(repository) is None
        return SingleFile.recognises(repository) or ReleaseFolder.recognises(repository)

    def config(self) -> WanConfig:
        """Ask again after `fetch`, because sizes that no file states are assumed until then."""
        architecture = self._base() if (single_file := self._single_file()) is None else single_file.architecture
        if not architecture.fits_its_vae:
            raise StartupError(f"the transformer's channels do not fit a VAE with z_dim {architecture.vae.z_dim}")
        sampler, shift = self._schedule(architecture)
        names = [self._repository.name, self.folder.repository.name]
        release = recognise_release(names, list(architecture.experts.values()), architecture.image, shift)
        return WanConfig(**vars(architecture), sampler=sampler, shift=release.choose_shift(shift), release=release)

    def fetch(self) -> Path:
        """Download all, so that a missing file shows before the first is loaded. Returns the tokenizer's."""
        config = self.config()
        for network in (*config.experts, "vae", "text_encoder", *(["image_encoder"] if config.clip else [])):
            self._weights_of(network).fetch()
        return self.folder.repository.file(self.folder.TOKENIZER)

    def load_into(self, networks: Networks, device: torch.device, dtype: torch.dtype) -> None:
        for name, network in networks.named_children():
            try:
                if network in networks.experts:
                    self._load_expert(self._weights_of(name), network, device, dtype)
                else:
                    self._weights_of(name).load_into(network, device, dtype)
            except StartupError as error:
                raise StartupError(f"{name}: {error}") from error

    def _load_expert(
        self, file: CheckpointFile, expert: torch.nn.Module, device: torch.device, dtype: torch.dtype
    ) -> None:
        weights = file.weights()
        gates = sorted(name for name in weights if _SPARSE_GATE in name)
        if gates and self._options.attention != "dense":
            problem = f"the tensor {gates[0]} is for FastVideo's sparse attention, which is not supported"
            raise StartupError(f"{problem}; --option attention=dense runs the model without it, with other pictures")
        rename, unread = stored_names(expert, weights) if isinstance(file, DiffusersFile) else (str, [])
        weights.load_strictly(expert, device, dtype, rename, [*unread, *gates])

    def _base(self) -> Architecture:
        return self.folder.architecture(is_turbo=self._options.schedule == "turbowan")

    def _single_file(self) -> SingleFile | None:
        if self._repository.single_file is None:
            return None
        return SingleFile(self._repository, self._base(), self._options.replaces)

    def _weights_of(self, network: str) -> CheckpointFile:
        single_file = self._single_file()
        return single_file.file if single_file and single_file.network == network else self.folder.weights_of(network)

    def _schedule(self, architecture: Architecture) -> tuple[Sampler, float | None]:
        chosen = self._options.schedule
        if architecture.experts["transformer"].sparse_share and chosen != "fastwan":
            return TURBOWAN_I2V_TIMESTEPS if architecture.image == "channels" else TURBOWAN_TIMESTEPS, FASTWAN_SHIFT
        if chosen == "fastwan" or self.folder.is_distilled:
            return FASTWAN_TIMESTEPS, FASTWAN_SHIFT
        return self.folder.scheduler()


def why_stock_pipeline(repository: Repository) -> str | None:
    """Why a diffusers folder must run on diffusers' own pipeline, if it must. There is none for a distilled model."""
    folder = DiffusersFolder(repository)
    return None if folder.is_distilled else folder.why_unsupported()


def _base_of(repository: Repository, options: Options) -> Repository:
    """`base_model` may be meant for another of the server's models, so a whole checkpoint does not refuse it."""
    if repository.single_file is None:
        return repository
    if options.base_model is None:
        raise StartupError(f"{repository.name} is only a transformer; name the rest with --option base_model=MODEL")
    return Repository(options.base_model)


def _open_folder(repository: Repository) -> DiffusersFolder | ReleaseFolder:
    if DiffusersFolder.recognises(repository):
        return DiffusersFolder(repository)
    if ReleaseFolder.recognises(repository):
        return ReleaseFolder(repository)
    raise StartupError(f"--option base_model={repository.location} is not a whole Wan model")
