"""The page: static files, with no build step."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_FOLDER = Path(__file__).with_name("static")
# With this Content Security Policy, the browser loads nothing from other origins and runs no inline script.
_POLICY = "default-src 'self'; img-src 'self' blob:; media-src 'self' blob:; form-action 'none'; frame-ancestors 'none'"
_REVALIDATE = {"Cache-Control": "no-cache"}  # Else a browser would mix the scripts of two releases.


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_REVALIDATE)
        return response


async def index(request: Request) -> Response:
    return FileResponse(_FOLDER / "index.html", headers={"Content-Security-Policy": _POLICY} | _REVALIDATE)


ROUTES: list[BaseRoute] = [Route("/", index), Mount("/static", _Files(directory=_FOLDER))]
