"""Finding each model's adapter, among those of the `worldsvc.adapters` entry-point group."""

from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from pathlib import Path

from worldsvc.protocol.errors import StartupError
from worldsvc.protocol.parsing import suggestion
from worldsvc.repository import MARKERS, Repository
from worldsvc.sdk.adapter import Adapter


def find_adapters(locations: list[str], options: Mapping[str, str], taken_names: Iterable[str] = ()) -> list[Adapter]:
    """An adapter for each model, given the options that it knows. An option that no adapter knows is refused."""
    families: dict[str, type[Adapter]] = {point.name: point.load() for point in entry_points(group="worldsvc.adapters")}
    chosen = [_recognise(location, families) for location in locations]
    names = [*(repository.name for _, repository in chosen), *set(taken_names)]
    for _, repository in chosen:
        if repository.revision and names.count(repository.name) > 1:  # Two revisions of one model need two names.
            repository.name += f"@{repository.revision}"
    known = sorted({name for family, _ in chosen for name in family.Options.model_fields})
    if unknown := options.keys() - known:
        models = ", ".join(repository.name for _, repository in chosen)
        problem = f"--option: unknown option {min(unknown)!r} for {models}"
        raise StartupError(f"{problem}; the options here are: {', '.join(known) or 'none'}")
    adapters = []
    for family, repository in chosen:
        own_options = {name: value for name, value in options.items() if name in family.Options.model_fields}
        adapters.append(family(repository, own_options))
    return adapters


def _recognise(location: str, families: dict[str, type[Adapter]]) -> tuple[type[Adapter], Repository]:
    if location in families and (folder := families[location].built_in):
        return families[location], Repository(folder, name=location)
    try:
        repository = Repository(location)
        repository.is_companion = False
        return _family_of(repository, families), repository
    except StartupError as error:
        known = [name for name, family in families.items() if family.built_in]
        known += [hub_id for family in families.values() for hub_id in family.hub_ids]
        hint = "" if Path(location).exists() else suggestion(location, known)
        raise StartupError(f"{error}{hint}") from error


def _family_of(repository: Repository, families: dict[str, type[Adapter]]) -> type[Adapter]:
    location = repository.location
    for family in families.values():
        if location.casefold() in map(str.casefold, family.hub_ids):
            return family
    problems = []
    for family in families.values():
        try:
            if family.recognises(repository):
                return family
        except StartupError as error:  # The right family may not need the file that this one cannot read.
            problems.append(error)
    if problems:
        raise problems[0]
    if not any(map(repository.find, MARKERS)):
        raise StartupError(f"{location} has no {' or '.join(MARKERS)}, and no weight file of a release known here")
    raise StartupError(f"{location} is of no model family known here ({', '.join(families)})")
