"""Finding the transformer's file, and telling which release it is of."""

import itertools
import logging
from pathlib import PurePosixPath

from worldsvc.adapters.lingbot_world.networks import RAY_VALUES
from worldsvc.adapters.lingbot_world.presets import PRESETS, Preset
from worldsvc.sdk import CheckpointFile, Repository, StartupError, Weights

log = logging.getLogger(__name__)

_UNDISTILLED = ("-bid", "-causal-pretrain")
_RAY_EMBEDDING = "patch_embedding_wancamctrl.weight"
# As v2's loader tries them. The copies in diffusers' layout have `transformer/`, with the same names in it.
_PLACES = [
    f"{folder}{stem}.safetensors{index}"
    for folder, stem, index in itertools.product(
        ("transformers/", "", "transformer/"), ("diffusion_pytorch_model", "model"), (".index.json", "")
    )
]


def find_transformer(repository: Repository, preset: Preset) -> str:
    """The file's name. The hub is asked only if nothing has been downloaded."""
    places = [preset.weights, *_PLACES]
    return _first_on_disk(repository) or next(filter(repository.has, places), preset.weights)


def has_camera_layers(repository: Repository) -> bool:
    """Of the files that are here already. The undistilled models on the hub look the same, so it is not asked."""
    name = _first_on_disk(repository)
    if name is None:
        return False
    if name.endswith(".json"):  # The index tells even if a shard is missing, and loading then names that shard.
        return _RAY_EMBEDDING in str(repository.settings(name).get("weight_map"))
    return _RAY_EMBEDDING in CheckpointFile(repository, name).weights()


def release_of(repository: Repository) -> str:
    """The weights hold no settings, so this goes by the folder's name, or else by how the transformer was saved."""
    folder = PurePosixPath(repository.name).name.casefold()
    if folder.endswith(_UNDISTILLED):
        raise StartupError(f"{repository.name} has the name of an undistilled model, which is not supported")
    for release, preset in PRESETS.items():
        if folder.startswith(PurePosixPath(preset.hub_id).name):
            return release
    release = _release_by_layout(repository)
    log.info("%s is taken for LingBot-World %s; give --option release if it is another", repository.name, release)
    return release


def _release_by_layout(repository: Repository) -> str:
    name = _first_on_disk(repository) or ""
    embedding = CheckpointFile(repository, name).weights().get(_RAY_EMBEDDING)
    width = None if embedding is None else embedding.shape[0]
    is_saved_as_the_small_one = name.startswith("model.") and width != PRESETS["v1"].sizes.dim
    if width == PRESETS["v2_1.3b"].sizes.dim or is_saved_as_the_small_one:
        return "v2_1.3b"
    return "v2_14b" if name.startswith("transformers/") else "v1"


def refuse_act_layout(weights: Weights) -> None:
    if _RAY_EMBEDDING in weights and (width := weights.shape(_RAY_EMBEDDING)[-1]) != RAY_VALUES:
        problem = f"{_RAY_EMBEDDING} takes {width} values for a token, and a camera's rays are {RAY_VALUES}"
        raise StartupError(f"{problem}; LingBot-World's Act models, which take keys in their place, are not supported")


def _first_on_disk(repository: Repository) -> str | None:
    return next(filter(repository.on_disk, _PLACES), None)
