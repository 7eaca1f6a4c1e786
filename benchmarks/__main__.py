"""The benchmarks, on random weights and with no download. Each part runs in a process of its own."""

import argparse
import importlib
import json
import subprocess
import sys
from pathlib import Path

from worldsvc.engine.workers.launching import environment

THROUGH_THE_SERVER = {
    "wan-decoding": "models.wan_pipeline.decoding",
    "wan": "models.wan_pipeline.denoising",
    "chunk": "models.chunks.run",
    "taehv": "models.streams.decoders",
    "self-forcing-taehv": "models.streams.self_forcing",
    "lingbot-world": "models.streams.lingbot_world",
    "decode-on": "models.streams.decoding_beside",
    "dreamzero": "models.dreamzero.call",
    "dreamzero-realtime": "models.dreamzero.realtime",
    "first-actions": "models.dreamzero.first_actions",
    "batching": "server.sessions.batching",
    "planning": "server.planning.run",
    "replicas": "server.sessions.replicas",
    "scaling": "server.sessions.scaling",
    "overhead": "server.overhead.run",
}
NETWORKS_ALONE = {
    "vae": "models.wan_vae.run",
    "self-forcing": "models.self_forcing.run",
    "accelerations": "models.self_forcing.accelerations",
    "joint-passes": "models.joint_passes.run",
}
PARTS = THROUGH_THE_SERVER | NETWORKS_ALONE
ON_CPU = [name for name in PARTS if name not in ("dreamzero-realtime", "decode-on")]
ON_GPU = [
    "self-forcing",
    "chunk",
    "self-forcing-taehv",
    "lingbot-world",
    "taehv",
    "decode-on",
    "wan-decoding",
    "vae",
    "dreamzero",
    "dreamzero-realtime",
    "wan",
    "accelerations",
    "joint-passes",
]


def run_part(name: str, arguments: argparse.Namespace) -> None:
    import torch

    from benchmarks.harness.comparing import Machine
    from worldsvc.worker import devices

    device = devices.choose_device(arguments.device)
    dtype = devices.choose_dtype("auto", device)
    devices.prepare(device, dtype)  # For the baselines too.
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"\n== {name}: {hardware}, {dtype}, torch {torch.__version__}", flush=True)
    module, _, function = PARTS[name].rpartition(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    figures = measure(Machine(device, dtype, arguments.rounds, arguments.tiny))
    if arguments.figures:
        (arguments.figures / f"{name}.json").write_text(json.dumps(figures or {}))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all that suit the device")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="use sizes that only show that a part runs")
    parser.add_argument("--figures", type=Path, metavar="FOLDER", help="write each part's figures there, as PART.json")
    parser.add_argument("--here", action="store_true", help="run the parts in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    flags = ["--here", f"--device={arguments.device}", f"--rounds={arguments.rounds}"]
    flags += ["--tiny"] if arguments.tiny else []
    flags += [f"--figures={arguments.figures}"] if arguments.figures else []
    command = [sys.executable, "-m", "benchmarks"]
    failed = []
    for name in arguments.parts or (ON_CPU if arguments.device == "cpu" else ON_GPU):
        if arguments.here:
            run_part(name, arguments)
        # The baselines get the allocator's settings that a worker has.
        elif subprocess.run([*command, name, *flags], env=environment(arguments.device)).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
