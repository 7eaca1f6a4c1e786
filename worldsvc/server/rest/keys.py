"""Adding, rotating and revoking keys."""

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from worldsvc.engine.keys import Key, Keyring, Role
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.parsing import parse_input
from worldsvc.server.access import require_admin
from worldsvc.server.rest.uploads import read_fields

_LONGEST_GRACE_S = 30 * 86400


class NewKey(BaseModel, extra="forbid"):
    name: str = Field(pattern=r"^\w[\w.@-]*$", max_length=64)
    role: Role = "user"


class Rotation(BaseModel, extra="forbid"):
    grace_seconds: float = Field(0, ge=0, le=_LONGEST_GRACE_S, description="For how long the old secret still works.")


async def list_keys(request: Request) -> Response:
    """Each key's name, its role, and the owner id that /stats shows."""
    return JSONResponse({"object": "list", "data": [_describe(key) for key in _keyring(request).current()]})


async def create_key(request: Request) -> Response:
    """Add a key. Only this answer has its secret."""
    keys = _keyring(request)
    asked = parse_input(NewKey, await read_fields(request))
    sessions = request.app.state.engine.registry.stored()
    if asked.role == "user" and not keys.are_required and (sessions or request.app.state.jobs.unfinished()):
        problem = "the first user's key closes this open server, and its sessions and jobs would then belong to no key"
        raise ServiceError(Code.IN_USE, f"{problem}; export or close them first")
    return _with_secret(*keys.add(asked.name, asked.role))


async def rotate_key(request: Request) -> Response:
    """Give a key a new secret. It keeps its sessions and jobs."""
    keys = _keyring(request)
    asked = parse_input(Rotation, await read_fields(request))
    return _with_secret(*keys.rotate(request.path_params["name"], asked.grace_seconds))


async def revoke_key(request: Request) -> Response:
    """Refuse a key and its tokens from now on, and close their sockets."""
    name = request.path_params["name"]
    _keyring(request).revoke(name)
    return JSONResponse({"name": name, "object": "key.deleted", "deleted": True})


def _keyring(request: Request) -> Keyring:
    require_admin(request)
    if request.state.key is None:  # Whoever added the first key would be locked out of this route.
        raise ServiceError(Code.FORBIDDEN, "keys can be changed only on a server that has an --admin-key")
    keys: Keyring = request.app.state.engine.keys
    return keys


def _describe(key: Key) -> dict[str, str]:
    return {"object": "key", **key.model_dump(include={"name", "role", "owner"})}


def _with_secret(key: Key, secret: str) -> Response:
    return JSONResponse(_describe(key) | {"key": secret}, headers={"Cache-Control": "no-store"})


ROUTES = [
    Route("/v1/keys", list_keys),
    Route("/v1/keys", create_key, methods=["POST"]),
    Route("/v1/keys/{name}/rotate", rotate_key, methods=["POST"]),
    Route("/v1/keys/{name}", revoke_key, methods=["DELETE"]),
]
