"""The flags that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

Device = Annotated[
    str | None, typer.Option(help="auto, cpu, cuda, cuda:N, or for a server a list: cuda:0,cuda:1.  [default: auto]")
]
Dtype = Annotated[
    str | None, typer.Option(help="auto (float32 on a CPU, else bfloat16), float32, bfloat16 or float16.")
]
AdapterOptions = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting of the model's adapter; may be repeated.")
]
Model = Annotated[str, typer.Argument(help="A folder or a hub id.")]
OffloadMode = Annotated[
    str | None,
    typer.Option(
        help="Keep weights off the device: text-encoder, components, layers or none.  [default: auto, which is "
        "text-encoder where a GPU has no room for a session otherwise]"
    ),
]
OffloadTo = Annotated[str | None, typer.Option(help="Where they wait: host or disk.  [default: host]")]
Prefetch = Annotated[int | None, typer.Option(help="How many layers are fetched ahead.  [default: 1]")]
Fp8 = Annotated[bool | None, typer.Option("--fp8", help="Lossy: run the transformer's products in FP8.")]
LoraDir = Annotated[Path | None, typer.Option(help="The folder that LoRAs' paths are relative to.")]
Lora = Annotated[list[str] | None, typer.Option(metavar="PATH[:STRENGTH[:TARGET]]", help="May be repeated.")]
Reduction = Annotated[
    bool | None, typer.Option(help="Turn frames into uint8 before they leave the device.  [default: on]")
]
PerfLog = Annotated[Path | None, typer.Option(help="Append performance records to this file, as JSON lines.")]
AdminKey = Annotated[str | None, typer.Option(help="The key for /stats, /metrics and administration.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file with a key for each flag.")]
