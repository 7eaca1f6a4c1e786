"""Resolving a branch or a tag to a commit, so that all of a model's files are of one upload."""

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from worldsvc.hub import cache
from worldsvc.hub.pins import Pins
from worldsvc.hub.requests import ask_hub

_pins: Pins | None = None
_resolved: dict[tuple[str, str], str] = {}  # By id and revision, until `keep_for_offline_use`.


def use_pins(pins: Pins) -> None:
    """For every repository that this process reads from now on."""
    global _pins
    _pins = pins


def commit_of(hub_id: str, revision: str | None, is_offline: bool, is_companion: bool) -> str | None:
    """None if the hub cannot be asked, and the cache does not know."""
    location = hub_id if revision is None else f"{hub_id}@{revision}"
    if is_companion:  # Its pin must stay, even if the same repository is served, and then unloaded.
        location += "@~companion"
    if _pins is not None and (pinned := _pins.find(location)):
        return pinned
    revision = revision or "main"
    commit = cache.cached_commit(hub_id, revision) if is_offline else _resolve(hub_id, revision)
    return _pins.add(location, commit) if _pins is not None and commit else commit


def keep_for_offline_use() -> None:
    """Call it when all files are there. Until then, an offline start goes on using the last commit that was whole."""
    while _resolved:
        (hub_id, revision), commit = _resolved.popitem()
        cache.set_cached_commit(hub_id, revision, commit)


def _resolve(hub_id: str, revision: str) -> str | None:
    def ask() -> str | None:
        url = huggingface_hub.hf_hub_url(hub_id, "config.json", revision=revision)
        try:
            return huggingface_hub.get_hf_file_metadata(url).commit_hash
        except RemoteEntryNotFoundError as error:  # The answer names the commit, even if there is no such file.
            commit: str | None = error.response.headers.get("X-Repo-Commit")
            return commit

    commit = ask_hub(ask, hub_id, f"revision {revision}")
    if commit is not None and commit != revision:
        _resolved[hub_id, revision] = commit
        if cache.cached_commit(hub_id, revision) is None:
            cache.set_cached_commit(hub_id, revision, commit)
    return commit
