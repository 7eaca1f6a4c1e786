"""Access control: API keys, tokens, and which web pages may use the server."""

import base64
import contextlib
import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from worldsvc.protocol.addresses import is_loopback
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, StartupError
from worldsvc.server import tokens
from worldsvc.server.http_errors import error_response
from worldsvc.settings import Settings

# A browser cannot set a WebSocket's headers. It sends its key by offering this subprotocol and `key.<base64url>`.
SUBPROTOCOL = "worldsvc"

_OPEN_PATHS = ("/", "/healthz", "/readyz", "/openapi.json")
_TOKEN_PATHS = ("/v1/session", "/v1/models")


def check_exposure(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.api_key or settings.allow_unauthenticated):
        raise StartupError(f"--host {settings.host} is open to others: give an --api-key, or --allow-unauthenticated")


def require_admin(connection: HTTPConnection) -> None:
    if not connection.state.is_admin:
        raise ServiceError(Code.FORBIDDEN, "this needs the admin key")


def visible_models(connection: HTTPConnection, models: list[Description]) -> list[Description]:
    grant = connection.state.grant
    return [model for model in models if grant is None or model.name == grant.model]


def access_middleware(settings: Settings, signer: tokens.TokenSigner) -> list[Middleware]:
    """CORS comes first, because a preflight carries no key, and a page must be able to read a refusal too."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=_allowed_origins(settings),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["*"],
        allow_private_network=True,
    )
    access = Middleware(Access, settings, signer)
    return [cors, access] if settings.allow_origin else [access]


class Access:
    """Middleware that sets `owner`, `is_admin` and a token's `grant` in a request's state, or refuses the request."""

    def __init__(self, app: ASGIApp, settings: Settings, signer: tokens.TokenSigner) -> None:
        self._app = app
        self._signer = signer
        self._settings = settings
        self._api_digests = [_digest(key.encode()) for key in settings.api_key]
        self._admin_digest = None if settings.admin_key is None else _digest(settings.admin_key.encode())
        self._all_digests = {digest for digest in (*self._api_digests, self._admin_digest) if digest}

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
        key = _presented_key(connection)
        if key is None or not key.startswith(tokens.PREFIX) or _digest(key) in self._all_digests:
            state.owner, state.is_admin = self._identify(key)
            state.grant = None
            return
        owners = map(_owner, self._all_digests) if self._api_digests else [""]
        state.owner, state.grant = self._signer.read(key, owners)
        state.is_admin = False
        if connection.scope["path"] not in _TOKEN_PATHS:
            raise ServiceError(Code.FORBIDDEN, f"a token is only for {' and '.join(_TOKEN_PATHS)}; this needs a key")

    def _identify(self, key: bytes | None) -> tuple[str, bool]:
        """Returns the key's owner id, and whether it has the admin's rights.

        Every digest is compared, in constant time, so that timing reveals nothing about a key.
        """
        digest = _digest(key or b"")
        is_admin = self._admin_digest is not None and hmac.compare_digest(digest, self._admin_digest)
        is_user = sum(hmac.compare_digest(digest, known) for known in self._api_digests) > 0
        if not self._api_digests:
            return "", is_admin or self._admin_digest is None
        if key and (is_admin or is_user):
            return _owner(digest), is_admin
        problem = "the key is not known here" if key else "send a key, as `Authorization: Bearer KEY`"
        raise ServiceError(Code.UNAUTHORIZED, problem)

    def _check_origin(self, connection: HTTPConnection) -> None:
        origin = connection.headers.get("origin")
        host = connection.headers.get("host", "")
        allowed = _allowed_origins(self._settings)
        if origin is not None and origin not in allowed and origin.partition("://")[2] != host:
            raise ServiceError(Code.FORBIDDEN, "a page from another origin may not use this server; see --allow-origin")
        # DNS rebinding: a page can make its own name resolve to this machine, and then passes the check above.
        is_browser = origin is not None or connection.headers.get("user-agent", "").startswith("Mozilla/")
        is_exposed = self._api_digests or not is_loopback(self._settings.host)
        allowed_hosts = (urlsplit(each).netloc for each in allowed)
        if is_browser and not is_exposed and not _is_local(host) and host not in allowed_hosts:
            raise ServiceError(Code.FORBIDDEN, "a browser must reach this server as localhost; see --allow-origin")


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


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(b"worldsvc key:" + key).digest()


def _owner(digest: bytes) -> str:
    return digest.hex()[:16]
