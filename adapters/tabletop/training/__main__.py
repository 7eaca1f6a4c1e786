"""The training command. Each part resumes from the run folder, and parts may train side by side."""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from worldsvc.adapters.tabletop.model import Networks
from worldsvc.adapters.tabletop.training import behaviour, checkpoints, language, loop, pixels
from worldsvc.adapters.tabletop.training.recipe import CONFIG

STEPS = {"encoder": 4000, "decoder": 9000, "transformer": 16000}


class Trainer:
    def __init__(self, run: Path) -> None:
        torch.manual_seed(0)
        self.run = run
        self.whole = Networks(CONFIG)
        vae = self.whole.vae
        network = self.whole.network
        text = self.whole.text
        pixels.initialise(vae)
        behaviour.initialise(network)
        self.modules = {
            "encoder": nn.ModuleList([vae.encoder, vae.quant_conv]),
            "decoder": nn.ModuleList([vae.decoder, vae.post_quant_conv]),
            "transformer": nn.ModuleList([network, text]),
        }
        self.losses = {
            "encoder": partial(pixels.encoder_losses, vae),
            "decoder": partial(pixels.decoder_losses, vae),
            "transformer": partial(behaviour.losses, network, text),
        }

    def train(self, part: str, steps: int) -> None:
        self.run.mkdir(parents=True, exist_ok=True)
        rate = 2e-3 if part == "transformer" else 4e-3
        loop.train(self.modules[part], self.losses[part], steps=steps, rate=rate, file=self.run / f"{part}.pt")

    def export(self, output: Path) -> None:
        for part, module in self.modules.items():
            module.load_state_dict(torch.load(self.run / f"{part}.pt", weights_only=True)["model"])
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output) as folder:
            self._write_checkpoint(Path(folder))
            checkpoints.install(Path(folder), output)

    def _write_checkpoint(self, folder: Path) -> None:
        save_file({name: p.detach() for name, p in self.whole.named_parameters()}, folder / "model.safetensors")
        (folder / "config.json").write_text(CONFIG.model_dump_json(indent=1) + "\n")
        language.build_tokenizer().save(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=[*STEPS, "export"], help="default: all of them, in turn")
    parser.add_argument("--run", type=Path, default=Path("runs/tabletop"), help="where progress is kept")
    parser.add_argument("--output", type=Path, help="where the checkpoint goes (default: RUN/checkpoint)")
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(arguments.threads)
    torch.set_flush_denormal(True)
    trainer = Trainer(arguments.run)
    for part in [arguments.part] if arguments.part else [*STEPS, "export"]:
        if part == "export":
            output = arguments.output or arguments.run / "checkpoint"
            trainer.export(output)
            print(f"The checkpoint is in {output}. Stored sessions need the weights that they were made with.")
            print(f"To serve the earlier weights beside the new ones:\n  {checkpoints.serve_command(output)}")
        else:
            trainer.train(part, arguments.steps or STEPS[part])


if __name__ == "__main__":
    main()
