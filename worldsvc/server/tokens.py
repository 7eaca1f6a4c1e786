"""Short-lived tokens, for pages that cannot keep a key secret.

A token is its grant and a signature. The server stores only the secret that it signs with, so tokens outlive a restart.
"""

import base64
import hmac
import secrets
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.storage.syncing import write_durably

PREFIX = b"wst_"


class Grant(BaseModel, frozen=True):
    """What a token allows."""

    model: str
    session: str | None  # If set, it may use that session, and open none.
    id_prefix: str  # Of the sessions that it opens or forks. That is how they are known to be its own.
    max_sessions: int
    expires_at: int

    @property
    def seconds_left(self) -> float:
        return self.expires_at - time.time()

    def check_unexpired(self) -> None:
        if self.seconds_left <= 0:
            raise token_expired()


def token_expired() -> ServiceError:
    return ServiceError(Code.UNAUTHORIZED, "the token has expired")


class TokenSigner:
    def __init__(self, secret_file: Path) -> None:
        self._secret_file = secret_file

    def issue(self, owner: str, grant: Grant) -> str:
        body = PREFIX + _base64(grant.model_dump_json().encode())
        return (body + b"." + self._signature(owner, body)).decode()

    def read(self, token: bytes, owners: Iterable[str]) -> tuple[str, Grant]:
        """Its owner and its grant. The token does not name its owner, whose id is derived from the key."""
        body, _, signature = token.partition(b".")
        for owner in owners:
            if hmac.compare_digest(signature, self._signature(owner, body)):
                grant = Grant.model_validate_json(base64.urlsafe_b64decode(body.removeprefix(PREFIX) + b"=="))
                grant.check_unexpired()
                return owner, grant
        raise ServiceError(Code.UNAUTHORIZED, "the token was not made here, or its key has been removed")

    def id_prefix(self, model: str, session: str | None, user: str | None) -> str:
        """The same for all of a user's tokens, so that a new token goes on with the sessions of an old one."""
        name = secrets.token_bytes() if user is None else repr((model, session, user)).encode()
        return hmac.digest(self._secret, name, "sha256").hex()[:16] + "-"

    def _signature(self, owner: str, body: bytes) -> bytes:
        return _base64(hmac.digest(self._secret, owner.encode() + b"/" + body, "sha256"))

    @cached_property
    def _secret(self) -> bytes:
        try:
            if not self._secret_file.exists():
                write_durably(self._secret_file, secrets.token_bytes(32))
            return self._secret_file.read_bytes()
        except OSError as error:
            raise ServiceError(Code.STORAGE, f"the secret for tokens cannot be stored: {error.strerror}") from error


def _base64(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
