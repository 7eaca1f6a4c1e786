"""The JavaScript client on a page from another origin, with a token."""

import contextlib
import subprocess
import sys

import httpx
import pytest

from tests.page.visiting import session_ids
from tests.support.outages import MortalServer, free_port
from tests.support.servers import ROOT, plain_environment, until

EXAMPLE = ROOT / "examples/website"
BRIGHT_PIXELS = """() => {
  const { data } = document.querySelector("canvas").getContext("2d").getImageData(0, 0, 64, 64);
  const columns = [...Array(64 * 64).keys()].filter((at) => Math.min(...data.slice(4 * at, 4 * at + 3)) > 200);
  return columns.reduce((sum, at) => sum + (at % 64), 0) / columns.length || null;
}"""
USE_THE_CLIENT = """async ([server, key]) => {
  const { Client } = await import(`${server}/static/worldsvc.js`);
  const client = await Client.connect(server, { key });
  const body = JSON.stringify({ prompt: "red", num_frames: 5, seed: 7 });
  const video = client.fetch("v1/videos/sync", { method: "POST", body });
  return video.then((response) => response.headers.get("x-seed"), (error) => error.code);
}"""


@contextlib.contextmanager
def website(port, server):
    variables = {"WORLD_SERVER": f"http://127.0.0.1:{server.port}", "WORLD_KEY": "key", "PORT": str(port)}
    with subprocess.Popen([sys.executable, EXAMPLE / "serve.py"], env=plain_environment() | variables) as process:
        try:
            until(lambda: answers(f"http://127.0.0.1:{port}"))
            yield
        finally:
            process.terminate()


def answers(url):
    with contextlib.suppress(httpx.ConnectError):
        return httpx.get(url).is_success


def test_the_example_has_under_50_lines():
    assert sum(len((EXAMPLE / name).read_text().splitlines()) for name in ("index.html", "serve.py")) < 50


@pytest.mark.slow
def test_the_example_plays_and_goes_on_after_a_reload_and_a_kill(browser, tmp_path):
    def move():
        start = until(lambda: page.evaluate(BRIGHT_PIXELS))
        key = "ArrowRight" if start < 32 else "ArrowLeft"
        until(lambda: page.keyboard.press(key) or abs(page.evaluate(BRIGHT_PIXELS) - start) > 4)
        server.http.headers["Authorization"] = "Bearer admin"
        return session_ids(server)

    port = free_port()
    flags = ["--api-key", "key", "--admin-key", "admin", "--allow-origin", f"http://localhost:{port}"]
    with MortalServer(tmp_path, *flags) as server, website(port, server), browser.new_page() as page:
        page.goto(f"http://localhost:{port}")
        (world,) = move()
        page.reload()
        assert move() == [world]
        with server.down():
            pass
        server.http.headers["Authorization"] = "Bearer admin"
        until(lambda: server.session(world)["streaming"])
        assert move() == [world]

        address = f"http://127.0.0.1:{server.port}"
        token = server.http.post("/v1/tokens", json={"model": "tabletop"}).json()["token"]
        assert page.evaluate(USE_THE_CLIENT, [address, "key"]) == "7"
        assert page.evaluate(USE_THE_CLIENT, [address, token]) == "forbidden"
        page.goto(f"http://127.0.0.1:{port}/start.png")  # The same site, under a name that is not allowed.
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate(USE_THE_CLIENT, [address, "key"])
