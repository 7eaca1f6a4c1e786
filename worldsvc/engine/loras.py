"""Which LoRAs are set for each model. A job keeps those that were set when it was accepted."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from worldsvc.engine.lora_files import find_lora
from worldsvc.engine.workers.process import WorkerProcess
from worldsvc.ipc.jobs import CheckLoras
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, StartupError, bad_input, brief
from worldsvc.protocol.loras import LoraChoice, LoraUse
from worldsvc.protocol.parsing import parse
from worldsvc.settings import Settings

_MAX_NICKNAMES = 1024


@dataclass
class _ModelLoras:
    known: dict[str, tuple[str, str]] = field(default_factory=dict)  # By nickname: the path as given, and the file.
    active: dict[str, list[LoraUse]] = field(default_factory=dict)  # By network.
    unmerged: set[str] = field(default_factory=set)


class ServerLoras:
    def __init__(self, settings: Settings, worker: Callable[[str | None], Awaitable[WorkerProcess]]) -> None:
        self._settings = settings
        self._worker = worker
        self._by_model: dict[str, _ModelLoras] = defaultdict(_ModelLoras)
        self.started = asyncio.Event()

    async def start(self) -> None:
        """Set the LoRAs that `--lora` names."""
        if choices := [read_flag(text) for text in self._settings.lora]:
            models = (await self._worker(None)).info.models
            try:
                await self.set(next((each for each in models if each.lora_targets), models[0]), choices, is_admin=True)
            except ServiceError as error:
                raise StartupError(f"--lora: {error.message.removeprefix('lora: ')}") from error
        self.started.set()

    async def for_request(self, model: Description, choices: list[LoraChoice] | None, is_admin: bool) -> list[LoraUse]:
        await self.started.wait()
        if choices is not None:
            return await self._resolve(model, choices, is_admin)
        loras = self._by_model[model.name]
        return [use for network, uses in loras.active.items() if network not in loras.unmerged for use in uses]

    async def set(self, model: Description, choices: Sequence[LoraChoice], is_admin: bool) -> None:
        """Replace the LoRAs of the targeted networks. A nickname's new file also applies to the other networks."""
        uses = await self._resolve(model, choices, is_admin)
        loras = self._by_model[model.name]
        files = {use.name: (choice.path, use.file) for choice, use in zip(choices, uses, strict=True) if choice.path}
        if len(loras.known.keys() | files.keys()) > _MAX_NICKNAMES:
            raise bad_input("lora_nickname", f"a model has at most {_MAX_NICKNAMES}; use one again")
        loras.known |= files
        for network in model.lora_targets:
            if chosen := [use.model_copy(update={"target": network}) for use in uses if use.target in ("all", network)]:
                loras.active[network] = chosen
                loras.unmerged.discard(network)
            elif network in loras.active:
                loras.active[network] = [
                    use.model_copy(update={"file": loras.known[use.name][1]}) for use in loras.active[network]
                ]

    def forget(self, model: str) -> None:
        self._by_model.pop(model, None)

    def merge(self, model: Description, target: str, strength: float | None) -> None:
        loras = self._by_model[model.name]
        if not (networks := loras.active.keys() & _networks(model, target)):
            raise bad_input("target", "no LoRA is set for it")
        loras.unmerged -= networks
        if strength is None:
            return
        for network in networks:
            loras.active[network] = [use.model_copy(update={"strength": strength}) for use in loras.active[network]]

    def unmerge(self, model: Description, target: str) -> None:
        self._by_model[model.name].unmerged.update(_networks(model, target))

    def listing(self, model: Description) -> dict[str, Any]:
        loras = self._by_model[model.name]

        def entry(network: str, uses: list[LoraUse]) -> dict[str, Any]:
            names = [use.name for use in uses]
            is_merged = network not in loras.unmerged
            return {
                "nickname": ",".join(names),
                "nicknames": names,
                "path": ",".join(loras.known[name][0] for name in names),
                "merged": is_merged,
                "mode": "merged" if is_merged else "unmerged",
                "strength": uses[0].strength,
                "strengths": [use.strength for use in uses],
            }

        return {
            "loaded_adapters": [{"nickname": name, "path": path} for name, (path, _) in loras.known.items()],
            "active": {network: [entry(network, uses)] for network, uses in loras.active.items()},
        }

    async def _resolve(self, model: Description, choices: Sequence[LoraChoice], is_admin: bool) -> list[LoraUse]:
        uses = []
        known = self._by_model[model.name].known
        for choice in choices:
            _networks(model, choice.target)
            name = choice.name or PurePosixPath(choice.path or "").stem
            if choice.path is not None:
                file = str(await asyncio.to_thread(find_lora, choice.path, self._settings.lora_dir, is_admin))
            elif name in known:
                file = known[name][1]
            else:
                raise bad_input("lora", f"none is called {brief(name)}; give its path")
            uses.append(LoraUse(name=name, file=file, strength=choice.scale, target=choice.target, alpha=choice.alpha))
        if uses:
            worker = await self._worker(model.name)
            await worker.call(CheckLoras(model.name, uses))
        return uses


def read_flag(text: str) -> LoraChoice:
    """PATH, PATH:STRENGTH or PATH:STRENGTH:TARGET."""
    return parse(LoraChoice, dict(zip(("path", "scale", "target"), text.split(":", 2), strict=False)), "--lora")


def _networks(model: Description, target: str) -> tuple[str, ...]:
    if not model.lora_targets:
        why = ", because its sessions' weights must never change" if model.modes else ""
        raise ServiceError(Code.UNSUPPORTED, f"lora: {model.name} takes none{why}", "lora")
    if target not in ("all", *model.lora_targets):
        raise bad_input("target", f"{model.name} has no {target}")
    return model.lora_targets if target == "all" else (target,)
