"""Finding the transformer's file, and telling which release it is of."""

import itertools
from pathlib import PurePosixPath

from worldsvc.adapters.lingbot_world.networks import RAY_VALUES
from worldsvc.adapters.lingbot_world.presets import PRESETS, Preset
from worldsvc.sdk import CheckpointFile, Repository, StartupError, Weights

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
    """By its hub id or a folder of that name, and else by where its transformer is, and by the transformer's width."""
    location = repository.location.casefold()
    for release, preset in PRESETS.items():
        if location == preset.hub_id or repository.name.casefold().startswith(PurePosixPath(preset.hub_id).name):
            return release
    name = _first_on_disk(repository) or ""
    embedding = CheckpointFile(repository, name).weights().get(_RAY_EMBEDDING)
    width = None if embedding is None else embedding.shape[0]
    if width == PRESETS["v2_1.3b"].sizes.dim:
        return "v2_1.3b"
    if name.startswith("transformers/"):
        return "v2_14b"
    return "v2_1.3b" if name.startswith("model.") and width != PRESETS["v1"].sizes.dim else "v1"


def refuse_act_layout(weights: Weights) -> None:
    if _RAY_EMBEDDING in weights and (width := weights.shape(_RAY_EMBEDDING)[-1]) != RAY_VALUES:
        problem = f"{_RAY_EMBEDDING} takes {width} values for a token, and a camera's rays are {RAY_VALUES}"
        raise StartupError(f"{problem}; LingBot-World's Act models, which take keys in their place, are not supported")


def _first_on_disk(repository: Repository) -> str | None:
    return next(filter(repository.on_disk, _PLACES), None)
