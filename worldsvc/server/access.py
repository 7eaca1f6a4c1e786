"""Access control: API keys, tokens, and which web pages may use the server."""

import asyncio
import base64
import contextlib
import time
from urllib.parse import urlsplit

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from worldsvc.engine.keys import Keyring
from worldsvc.protocol.addresses import is_loopback
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, StartupError
from worldsvc.server import tokens
from worldsvc.server.http_errors import error_response
from worldsvc.settings import Settings

# A browser cannot set a WebSocket's headers. It sends its key by offering this subprotocol and `key.<base64url>`.
SUBPROTOCOL = "worldsvc"

_OPEN_PATHS = ("/", "/healthz", "/readyz", "/openapi.json")
_READ_ONLY_PATHS = ("/stats", "/metrics")
_TOKEN_PATHS = ("/v1/session", "/v1/models")


def check_exposure(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.api_key or settings.allow_unauthenticated):
        raise StartupError(f"--host {settings.host} is open to others: give an --api-key, or --allow-unauthenticated")


def require_admin(connection: HTTPConnection) -> None:
    if not connection.state.is_admin:
        raise ServiceError(Code.FORBIDDEN, "this needs the admin key")


def require_reader(connection: HTTPConnection) -> None:
    key = connection.state.key
    if key is None or key.role != "read-only":
        require_admin(connection)


async def until_revoked(connection: HTTPConnection, keys: Keyring) -> None:
    """Returns when the key that it came with, or that made its token, no longer works."""
    state = connection.state
    while True:
        own = [key for key in keys.valid() if key.owner == state.owner]
        if state.key is not None:
            own = [key for key in own if key.digest == state.key.digest]
        if keys.are_required and not own:
            return
        ends = [key.expires_at - time.time() for key in own if key.expires_at is not None]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(ends, default=None)):
                await keys.changed.next()


def visible_models(connection: HTTPConnection, models: list[Description]) -> list[Description]:
    grant = connection.state.grant
    return [model for model in models if grant is None or model.name == grant.model]


def access_middleware(settings: Settings, keys: Keyring, signer: tokens.TokenSigner) -> list[Middleware]:
    """CORS comes first, because a preflight carries no key, and a page must be able to read a refusal too."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=_allowed_origins(settings),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["*"],
        allow_private_network=True,
    )
    access = Middleware(Access, settings, keys, signer)
    return [cors, access] if settings.allow_origin else [access]


class Access:
    """Middleware that sets `key`, `owner`, `is_admin` and a token's `grant` in a request's state, or refuses it."""

    def __init__(self, app: ASGIApp, settings: Settings, keys: Keyring, signer: tokens.TokenSigner) -> None:
        self._app = app
        self._settings = settings
        self._keys = keys
        self._signer = signer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        try:
            self._check_origin(connection)
            is_open = scope["type"] == "http" and (scope["path"] in _OPEN_PATHS or scope["path"].startswith("/static/"))
            if not is_open:
                self._admit(connection)
        except ServiceError as error:
            await error_response(connection, error)(scope, receive, send)
            return
        await self._app(scope, receive, send)

    def _admit(self, connection: HTTPConnection) -> None:
        state = connection.state
        secret = _presented_key(connection)
        key = self._keys.identify(secret) if secret else None
        state.key = key
        state.grant = None
        state.is_admin = key is not None and key.role == "admin"
        if key is None and secret and secret.startswith(tokens.PREFIX):
            owners = {each.owner for each in self._keys.valid()} if self._keys.are_required else {""}
            state.owner, state.grant = self._signer.read(secret, owners)
            _limit_to(connection, _TOKEN_PATHS, "a token")
        elif not self._keys.are_required:
            state.owner = ""
            state.is_admin |= not any(each.role == "admin" for each in self._keys.valid())
        elif key is not None:
            state.owner = key.owner
        else:
            problem = "the key is not known here" if secret else "send a key, as `Authorization: Bearer KEY`"
            raise ServiceError(Code.UNAUTHORIZED, problem)
        if key is not None and key.role == "read-only":
            _limit_to(connection, _READ_ONLY_PATHS, "a read-only key")

    def _check_origin(self, connection: HTTPConnection) -> None:
        origin = connection.headers.get("origin")
        host = connection.headers.get("host", "")
        allowed = _allowed_origins(self._settings)
        if origin is not None and origin not in allowed and origin.partition("://")[2] != host:
            raise ServiceError(Code.FORBIDDEN, "a page from another origin may not use this server; see --allow-origin")
        # DNS rebinding: a page can make its own name resolve to this machine, and then passes the check above.
        is_browser = origin is not None or connection.headers.get("user-agent", "").startswith("Mozilla/")
        is_exposed = self._keys.are_required or not is_loopback(self._settings.host)
        allowed_hosts = (urlsplit(each).netloc for each in allowed)
        if is_browser and not is_exposed and not _is_local(host) and host not in allowed_hosts:
            raise ServiceError(Code.FORBIDDEN, "a browser must reach this server as localhost; see --allow-origin")


def _limit_to(connection: HTTPConnection, paths: tuple[str, ...], holder: str) -> None:
    if connection.scope["path"] not in paths:
        raise ServiceError(
            Code.FORBIDDEN, f"{holder} is only for {' and '.join(paths)}; this needs a key that may do more"
        )


def _allowed_origins(settings: Settings) -> list[str]:
    """As a browser writes them."""
    return [origin.rstrip("/").lower() for origin in settings.allow_origin]


def _is_local(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False


def _presented_key(connection: HTTPConnection) -> bytes | None:
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() in ("bearer", "api-key"):
        return key.strip().encode("latin-1")
    for offered in connection.scope.get("subprotocols", ()):
        if offered.startswith("key."):
            with contextlib.suppress(ValueError):
                return base64.urlsafe_b64decode(offered.removeprefix("key.") + "==")
    return None
