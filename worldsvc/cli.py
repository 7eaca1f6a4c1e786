"""The `worldsvc` command. Each command imports what it needs itself, so that `--help` appears at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from worldsvc.protocol.errors import StartupError

app = typer.Typer(
    help="Serve interactive world models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.  [default: auto]")]
Dtype = Annotated[
    str | None, typer.Option(help="auto (float32 on a CPU, else bfloat16), float32, bfloat16 or float16.")
]
AdapterOptions = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting of the model's adapter; may be repeated.")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file with a key for each flag.")]


@app.command()
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Folders or hub ids.  [default: tabletop]")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="0 takes any free port.  [default: 8000]")] = None,
    device: Device = None,
    dtype: Dtype = None,
    option: AdapterOptions = None,
    robot_reply: Annotated[
        str | None, typer.Option(help="array or map: the reply to a request with `endpoint`.  [default: array]")
    ] = None,
    max_sessions: Annotated[int | None, typer.Option(help="More are refused.  [default: 4096]")] = None,
    config: Config = None,
) -> None:
    """Run the server. Each flag can also be set as a WORLDSVC_* variable."""
    import asyncio

    from worldsvc.logs import configure_logging
    from worldsvc.server import run
    from worldsvc.settings import read_settings

    settings = read_settings({name: value for name, value in context.params.items() if name != "config"}, config)
    configure_logging()
    asyncio.run(run.serve(settings))


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A folder or a hub id.")] = "tabletop",
    device: Device = None,
    dtype: Annotated[str | None, typer.Option(help="By default both bfloat16 and float32 are shown.")] = None,
    option: AdapterOptions = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The device's memory, if not this one's.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Plan for this prompt, not for the longest one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print exact bytes as JSON.")] = False,
) -> None:
    """Show a model's weights, a session's bytes by item, and how many sessions fit. Reads configurations only."""
    from worldsvc.commands.plan import print_plan
    from worldsvc.settings import read_settings

    print_plan(
        read_settings({"models": [model], "device": device, "dtype": dtype, "option": option}), memory, prompt, as_json
    )


@app.command()
def stats(
    url: Annotated[str | None, typer.Option(help="The server's address, if not that of --host and --port.")] = None,
    host: Annotated[str | None, typer.Option(help="[default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="[default: 8000]")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /stats as it is.")] = False,
    config: Config = None,
) -> None:
    """Show who holds a running server's memory."""
    from worldsvc.commands.stats import print_stats
    from worldsvc.settings import read_settings

    settings = read_settings({"host": host, "port": port}, config)
    print_stats(url or f"http://{settings.host}:{settings.port}", watch, as_json)


def main() -> None:
    try:
        app()
    except StartupError as error:
        sys.exit(f"worldsvc: {error}")
