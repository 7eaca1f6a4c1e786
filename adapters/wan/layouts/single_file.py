"""A fine-tuned transformer as one file, under Wan's own names."""

from dataclasses import replace

from worldsvc.adapters.wan.config import Architecture
from worldsvc.sdk import CheckpointFile, Repository, StartupError
from worldsvc.sdk.wan import ClipConfig, TransformerFile

_IMAGE_EMBEDDING = "img_emb.proj.0.weight"


class SingleFile:
    """The file, and its base model's architecture with it in place. `replaces` says which of two experts it is."""

    def __init__(self, repository: Repository, base: Architecture, replaces: str | None) -> None:
        assert repository.single_file is not None
        if len(base.experts) > 1 and replaces is None:
            choices = "replaces=transformer for high noise, or replaces=transformer_2 for low"
            raise StartupError(
                f"the base model has two experts; say which {repository.name} is, with --option {choices}"
            )
        self.network = replaces or "transformer"
        if self.network not in base.experts:
            raise StartupError(f"--option replaces={replaces}: the base model has only one transformer")
        reads_clip = _IMAGE_EMBEDDING in CheckpointFile(repository, repository.single_file).weights()
        if reads_clip and base.clip is None:
            raise StartupError(f"{repository.name} reads a start image with CLIP, and the base model has none")
        original = base.experts[self.network]
        assumed = replace(original, image_dim=ClipConfig().vision_dim if reads_clip else None)
        self.file = TransformerFile(repository, repository.single_file, released=assumed)
        sizes = replace(self.file.config(), eps=original.eps, sparse_share=original.sparse_share)
        if sizes.text_dim != original.text_dim:
            widths = f"{sizes.text_dim} wide, and the base model's is {original.text_dim}"
            raise StartupError(f"{repository.name} needs a text encoder that is {widths}")
        if len(base.experts) > 1 and (sizes.in_dim, sizes.image_dim) != (original.in_dim, original.image_dim):
            raise StartupError(f"{repository.name} takes other inputs than the base model's other expert")
        clip = base.clip if reads_clip else None
        self.architecture = replace(base, experts=base.experts | {self.network: sizes}, clip=clip)

    @staticmethod
    def recognises(repository: Repository) -> bool:
        if repository.single_file is None:
            return False
        return "blocks.0.self_attn.q.weight" in CheckpointFile(repository, repository.single_file).weights()
