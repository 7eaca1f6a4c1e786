"""The keys that may use the server: those of the flags, and those that an admin has added since.

Only digests are stored. A key's sessions and jobs belong to its `owner`, which stays the same when it is rotated.
"""

import hashlib
import hmac
import logging
import secrets
import time
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, ValidationError

from worldsvc.engine.conditions import Signal
from worldsvc.protocol.errors import Code, ServiceError, StartupError, bad_input, brief, one_line
from worldsvc.settings import Settings
from worldsvc.storage.syncing import write_durably

log = logging.getLogger(__name__)

Role: TypeAlias = Literal["user", "read-only", "admin"]

_MAX_KEYS = 4096


class Key(BaseModel, frozen=True):
    name: str
    role: Role
    owner: str
    digest: str
    expires_at: float | None = None  # Once it has been rotated.


class _Changes(BaseModel, frozen=True):
    version: Literal[1] = 1
    keys: tuple[Key, ...] = ()
    retired: frozenset[str] = frozenset()  # Digests of the flags' keys that were revoked or rotated.
    has_had_users: bool = False  # Revoking the last one must not open the server to all.


class Keyring:
    """A change is on disk before it takes effect."""

    def __init__(self, settings: Settings, file: Path) -> None:
        self._file = file
        self._has_api_keys = bool(settings.api_key)
        given = [_of_a_flag(key, "user") for key in settings.api_key]
        given += [_of_a_flag(settings.admin_key, "admin")] if settings.admin_key else []
        self._given = {key.digest: key for key in given}
        self._changes = _read(file)
        self.changed = Signal()

    @property
    def are_required(self) -> bool:
        return self._has_api_keys or self._changes.has_had_users

    def valid(self) -> list[Key]:
        given = [key for key in self._given.values() if key.digest not in self._changes.retired]
        return given + self._stored()

    def current(self) -> list[Key]:
        """One for each name."""
        return [key for key in self.valid() if key.expires_at is None]

    def identify(self, secret: bytes) -> Key | None:
        """Every digest is compared, in constant time, so that timing reveals nothing about a key."""
        digest = _digest(secret)
        matches = [key for key in self.valid() if hmac.compare_digest(digest, key.digest)]
        return matches[0] if matches else None

    def add(self, name: str, role: Role) -> tuple[Key, str]:
        """Returns the key and its secret, which cannot be read again."""
        if any(key.name == name for key in self.current()):
            raise bad_input("name", f"there is a key {brief(name)} already")
        secret = _new_secret()
        key = Key(name=name, role=role, owner=secrets.token_hex(8), digest=_digest(secret.encode()))
        self._replace([], [key], f"key {name!r} was added, as {role}")
        return key, secret

    def rotate(self, name: str, grace_seconds: float) -> tuple[Key, str]:
        """The old secret works for so much longer."""
        old = self._find(name)
        secret = _new_secret()
        new = old.model_copy(update={"digest": _digest(secret.encode())})
        expires_at = time.time() + grace_seconds
        earlier = self._secrets_of(name)
        in_grace = [
            key.model_copy(update={"expires_at": min(key.expires_at or expires_at, expires_at)}) for key in earlier
        ]
        self._replace(earlier, [new, *(in_grace if grace_seconds else ())], f"key {name!r} was rotated")
        return new, secret

    def revoke(self, name: str) -> None:
        key = self._find(name)
        if [each for each in self.current() if each.role == "admin"] == [key]:
            raise ServiceError(Code.IN_USE, f"{brief(name)} is the last admin key; rotate it, or add another first")
        self._replace(self._secrets_of(name), [], f"key {name!r} was revoked")

    def _stored(self) -> list[Key]:
        return [key for key in self._changes.keys if key.expires_at is None or key.expires_at > time.time()]

    def _find(self, name: str) -> Key:
        for key in self.current():
            if key.name == name:
                return key
        raise ServiceError(Code.UNKNOWN_KEY, f"there is no key {brief(name)}")

    def _secrets_of(self, name: str) -> list[Key]:
        return [key for key in self.valid() if key.name == name]

    def _replace(self, old: list[Key], new: list[Key], event: str) -> None:
        kept = [key for key in self._stored() if key not in old]
        if len(kept) + len(new) > _MAX_KEYS:
            raise bad_input("name", f"a server has at most {_MAX_KEYS} keys")
        changes = _Changes(
            keys=(*kept, *new),
            retired=self._changes.retired | {key.digest for key in old if key.digest in self._given},
            has_had_users=self._changes.has_had_users or any(key.role == "user" for key in new),
        )
        try:
            write_durably(self._file, changes.model_dump_json(indent=1).encode())
        except OSError as error:
            raise ServiceError(Code.STORAGE, f"the keys cannot be stored: {error.strerror}") from error
        self._changes = changes
        self.changed.announce()
        log.info("%s", event)


def _of_a_flag(secret: str, role: Role) -> Key:
    digest = _digest(secret.encode())
    return Key(name=f"{role}-{digest[:8]}", role=role, owner=digest[:16], digest=digest)


def _new_secret() -> str:
    return f"wsk_{secrets.token_urlsafe(32)}"


def _digest(secret: bytes) -> str:
    return hashlib.sha256(b"worldsvc key:" + secret).hexdigest()


def _read(file: Path) -> _Changes:
    """To start without a file that cannot be read would let revoked keys in again."""
    try:
        return _Changes.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return _Changes()
    except (OSError, ValidationError) as error:
        raise StartupError(f"cannot read the keys in {file}: {one_line(error)}") from error
