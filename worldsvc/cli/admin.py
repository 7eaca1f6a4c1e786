"""The commands that ask a running server: `stats`, `load`, `unload` and `keys`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from worldsvc.cli.flags import AdapterOptions, AdminKey, Config

if TYPE_CHECKING:
    from worldsvc.cli.remote import Remote

app = typer.Typer()
keys = typer.Typer(help="Add, rotate and revoke a running server's keys.", no_args_is_help=True)
app.add_typer(keys, name="keys")

Url = Annotated[str | None, typer.Option(help="The server's address, if not that of --host and --port.")]
Host = Annotated[str | None, typer.Option(help="[default: 127.0.0.1]")]
Port = Annotated[int | None, typer.Option(help="[default: 8000]")]


@app.command()
def stats(
    context: typer.Context,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /stats as it is.")] = False,
    config: Config = None,
) -> None:
    """Show who holds a running server's memory."""
    from worldsvc.cli.stats import print_stats

    print_stats(_server(context), watch, as_json)


@app.command()
def load(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A folder on the server's machine, or a hub id.")],
    option: AdapterOptions = None,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    config: Config = None,
) -> None:
    """Add a model to a running server, and wait until it is ready."""
    from worldsvc.protocol.parsing import parse
    from worldsvc.settings import Settings

    options = parse(Settings, {"option": option or []}, "the command line").option
    location = str(Path(model).absolute()) if Path(model).exists() else model  # The server runs in another folder.
    loaded = _server(context).ask("POST", "/v1/models", {"model": location, "options": options}, timeout=None)
    print(f"loaded {loaded['id']}")


@app.command()
def unload(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="As /v1/models lists it.")],
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    config: Config = None,
) -> None:
    """Remove a model from a running server. Its sessions wait on disk for its return."""
    answer = _server(context).ask("DELETE", f"/v1/models/{quote(name)}", timeout=None)
    print(f"unloaded {name}; {answer['waiting_sessions']} sessions wait on disk")


@keys.command("list")
def list_keys(
    context: typer.Context,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    config: Config = None,
) -> None:
    """Show each key's owner id, role and name."""
    for key in _server(context).ask("GET", "/v1/keys")["data"]:
        print(f"{key['owner']}  {key['role']:9}  {key['name']}")


@keys.command()
def add(
    context: typer.Context,
    name: str,
    role: Annotated[str, typer.Option(help="user, read-only or admin.")] = "user",
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    config: Config = None,
) -> None:
    """Make a key, and print its secret."""
    _print_secret(_server(context).ask("POST", "/v1/keys", {"name": name, "role": role}))


@keys.command()
def rotate(
    context: typer.Context,
    name: str,
    grace: Annotated[float, typer.Option(help="Seconds for which the old secret still works.")] = 0,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    config: Config = None,
) -> None:
    """Give a key a new secret, and print it. The key keeps its sessions."""
    _print_secret(_server(context).ask("POST", f"/v1/keys/{quote(name)}/rotate", {"grace_seconds": grace}))


@keys.command()
def revoke(
    context: typer.Context,
    name: str,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    admin_key: AdminKey = None,
    config: Config = None,
) -> None:
    """Refuse a key from now on, and close its sockets."""
    _server(context).ask("DELETE", f"/v1/keys/{quote(name)}")
    print(f"revoked {name}")


def _server(context: typer.Context) -> "Remote":
    from worldsvc.cli.remote import Remote

    flags = context.params
    config = flags["config"] and Path(flags["config"])
    return Remote.from_flags(flags["url"], flags["host"], flags["port"], flags["admin_key"], config)


def _print_secret(key: dict[str, str]) -> None:
    print(f"the secret of {key['name']}, which is shown only now:", file=sys.stderr)
    print(key["key"])
