"""The files that a stream which reads a prompt takes from Wan's base model."""

from worldsvc.sdk import CheckpointFile, Repository, StartupError
from worldsvc.sdk.wan import TextEncoderFile, TransformerFile, VaeFile


class BaseFiles:
    """The VAE, umT5 and the tokenizer. Each is in one of the release's `folders`, or else in `base`."""

    def __init__(self, release: Repository, folders: tuple[str, ...], base: str) -> None:
        def find(name: str) -> tuple[Repository, str]:
            own = next(filter(release.on_disk, (folder + name for folder in folders)), None)
            return (release, own) if own else (Repository(base), name)

        self.vae = VaeFile(*find(VaeFile.NAME))
        self.text = TextEncoderFile(*find(TextEncoderFile.NAME))
        self.tokenizer = CheckpointFile(*find(TextEncoderFile.TOKENIZER))

    def all(self) -> list[CheckpointFile]:
        return [self.tokenizer, self.vae, self.text]

    def check_widths(self, generator: TransformerFile) -> None:
        """Only once all are downloaded. Before that, some sizes are assumed."""
        transformer = generator.config()
        if (self.text.config().dim, self.vae.config().z_dim) != (transformer.text_dim, transformer.out_dim):
            problem = f"{self.text.name} or {self.vae.name} of {self.text.repository.location}"
            raise StartupError(f"{generator.name} does not fit the widths of {problem}")
