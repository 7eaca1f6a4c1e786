"""Requesting a token with a key."""

import math
import time

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.protocol.errors import bad_input
from worldsvc.protocol.messages import MAX_ID_CHARACTERS
from worldsvc.protocol.parsing import parse_input
from worldsvc.server.rest.uploads import read_fields
from worldsvc.server.tokens import Grant, TokenSigner


class TokenParameters(BaseModel, extra="forbid"):
    model: str | None = Field(None, description="The token may open sessions of this model.")
    session: str | None = Field(None, description="In place of `model`: it may use this one session.")
    max_sessions: int | None = Field(
        None,
        ge=0,
        le=1024,
        description="How many it may have opened or forked at once. Default: 1, or 0 with `session`.",
    )
    expires_in: int = Field(600, ge=1, le=3600, description="In seconds.")
    user: str | None = Field(
        None, min_length=1, max_length=MAX_ID_CHARACTERS, description="Tokens of one user share their sessions."
    )


async def create_token(request: Request) -> Response:
    """A short-lived token for a browser, limited to a model or a session."""
    engine: Engine = request.app.state.engine
    signer: TokenSigner = request.app.state.tokens
    asked = parse_input(TokenParameters, await read_fields(request))
    model = await _model_of(asked, engine, request.state.owner)
    default_sessions = 1 if asked.session is None else 0
    grant = Grant(
        model=model,
        session=asked.session,
        id_prefix=signer.id_prefix(model, asked.session, asked.user),
        max_sessions=default_sessions if asked.max_sessions is None else asked.max_sessions,
        expires_at=math.ceil(time.time()) + asked.expires_in,
    )
    token = {"object": "token", "token": signer.issue(request.state.owner, grant)}
    return JSONResponse(token | grant.model_dump(exclude={"id_prefix"}), headers={"Cache-Control": "no-store"})


async def _model_of(asked: TokenParameters, engine: Engine, owner: str) -> str:
    if asked.model is None and asked.session is None:
        raise bad_input("model", "a token needs a `model` or a `session` to be limited to")
    named = await engine.model(asked.model)
    if asked.session is None:
        if not named.modes:
            raise bad_input("model", f"{named.name} has no sessions, and a token is only for those")
        return named.name
    own = engine.registry.find(owner, asked.session).model.name
    if asked.model not in (None, own):
        raise bad_input("model", f"the session's model is {own}")
    return own


ROUTES = [Route("/v1/tokens", create_token, methods=["POST"])]
