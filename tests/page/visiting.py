"""Using the page as a visitor does."""

import contextlib
import re

import pytest

from tests.support.servers import PATIENCE_S, until
from tests.support.videos import as_file, photo
from worldsvc.protocol.codec import unpack

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=1000 * PATIENCE_S)

MARKUP = "<img src=x onerror=alert(1)>"
PHOTO = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": as_file(photo(), "JPEG")}
NUMBER = re.compile(r"\d")
_FAILED_REQUEST = re.compile("Failed to load resource|WebSocket connection to")  # Tests cause those on purpose.
_PUSHER = """async () => {
  const { data } = document.getElementById("play-view").getContext("2d").getImageData(0, 0, 64, 64);
  return (await import("./static/world.js")).findPusher(data.filter((_, index) => index % 4 < 3));
}"""


@contextlib.contextmanager
def visit(browser, server, **options):
    """No test may cause a script error, or a request to anywhere else. `page.sent` has the socket's messages."""
    origin = f"http://127.0.0.1:{server.port}"
    faults = []

    def note_console(message):
        if message.type == "error" and not _FAILED_REQUEST.search(message.text):
            faults.append(message.text)

    def note_request(request):
        if not request.url.removeprefix("blob:").startswith((origin, "data:")):
            faults.append(request.url)

    with browser.new_context(**options) as context:
        page = context.new_page()
        page.sent = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note_console)
        page.on("request", note_request)
        page.on("websocket", lambda socket: socket.on("framesent", lambda data: page.sent.append(unpack(data))))
        page.goto(origin)
        yield page
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def go_to(page, tab):
    page.get_by_role("tab", name=tab).click()


def play(page):
    press(page, "Play")
    chunk_shown(page)


def walk_into(page, model):
    page.get_by_label("World model").select_option(model)
    expect(page.locator("#play-state")).to_have_text("Choose a start image to begin.")
    if page.get_by_label("Scene").is_visible():
        page.get_by_label("Scene").fill("a street")
    page.get_by_label("Start from").set_input_files(PHOTO)
    chunk_shown(page)


def chunk_shown(page, after=-1):
    """Waits until a later chunk than that is on the canvas, and gives its index."""
    text = until(lambda: (text := page.locator("#play-chunk").text_content()).isdigit() and int(text) > after and text)
    return int(text)


def fix_next_scene(page, draws):
    """x and y from 0 to 1, of the pusher and then of the red, the green and the blue disc."""
    page.evaluate("draws => { const random = Math.random; Math.random = () => draws.shift() ?? random(); }", draws)


def pusher(page):
    return page.evaluate(_PUSHER)


def wait_for_input(page, condition):
    def inputs():
        page.title()  # Asking the page lets its events arrive.
        return [message["inputs"] for message in page.sent if message["type"] == "input"]

    until(lambda: any(map(condition, inputs())))


def session_ids(server):
    return [session["id"] for session in server.stats()["sessions"]]
