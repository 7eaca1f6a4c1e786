import contextlib
import re

import numpy as np
import pytest

from testkit.tabletop import held_directions
from tests.support.browser import chromium
from tests.support.servers import PATIENCE_S, Server, until
from tests.support.videos import as_file, photo
from worldsvc.adapters.tabletop import world
from worldsvc.protocol.codec import unpack

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)>"
PUSHER = """async () => {
  const { data } = document.getElementById("play-view").getContext("2d").getImageData(0, 0, 64, 64);
  return (await import("./static/world.js")).findPusher(data.filter((_, index) => index % 4 < 3));
}"""

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextlib.contextmanager
def visit(browser, server):
    """No test may cause a script error, or a request to anywhere else."""
    page = browser.new_page()
    faults = []
    origin = str(server.http.base_url)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request", lambda request: request.url.removeprefix("blob:").startswith(origin) or faults.append(request.url)
    )
    page.steps = []

    def note_step(data):
        if (message := unpack(data))["type"] == "step":
            page.steps.append(message["inputs"])

    page.on("websocket", lambda socket: socket.on("framesent", note_step))
    with page:
        page.goto(origin)
        yield page
    assert faults == []


@pytest.fixture
def page(browser, server):
    with visit(browser, server) as page:
        expect(page.locator("#play-rate")).to_have_text(re.compile(r"\d"))
        yield page


def test_keys_and_the_pointer_move_the_pusher(page):
    for axis, keys in enumerate([("ArrowRight", "a"), ("s", "ArrowUp")]):
        start = page.evaluate(PUSHER)[axis]
        key, sign = (keys[0], 1) if start < 0.5 else (keys[1], -1)
        page.keyboard.down(key)
        until(lambda axis=axis, start=start, sign=sign: sign * (page.evaluate(PUSHER)[axis] - start) > 0.05)
        page.keyboard.up(key)
    box = page.locator("#play-view").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    until(lambda: np.abs(np.subtract(page.evaluate(PUSHER), 0.5)).max() < 0.04)
    expect(page.locator("#play-latency")).to_have_text(re.compile(r"\d+ ms"))
    expect(page.locator("#sessions")).to_contain_text("vae_decoder_cache")
    expect(page.locator("#sessions")).to_contain_text(re.compile(r"in real time · \d+ late chunks"))
    expect(page.locator("#devices")).to_contain_text(re.compile(r"\d+% of its time is committed"))


def test_a_task_is_carried_out_and_text_stays_text(page, server):
    with server.robot("/?model=puppet") as robot:
        robot.infer(MARKUP)
    page.get_by_role("tab", name="Give a task").click()
    expect(page.locator("#sessions")).to_contain_text("tabletop · policy")
    page.get_by_label("Task", exact=True).fill(f"reach the blue disc {MARKUP}")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#task-outcome")).to_have_text(f"“reach the blue disc {MARKUP}”: reached the blue disc.")
    expect(page.locator("#sessions")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0


def test_it_fits_a_phone_and_leaves_no_session_behind(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    for tab in page.get_by_role("tab").all():
        tab.click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("tab", name="Play").click()
    until(lambda: [each["streaming"] for each in server.stats()["sessions"]] == [True])
    page.goto("about:blank")
    until(lambda: server.stats()["sessions"] == [])


def test_the_pages_simulator_equals_the_real_one(page):
    scenes = np.float32([[[0.3, 0.5], [0.5, 0.52], [0.7, 0.45], [0.88, 0.6]]])
    actions = held_directions(0, 40)
    actions[:20] = [1, 0]
    script = """async ([start, actions]) => {
      const world = await import("./static/world.js");
      const scene = actions.reduce((before, action) => world.advance(before, action), start);
      return [scene, Array.from(world.render(scene))];
    }"""
    scene, pixels = page.evaluate(script, [scenes[0].tolist(), actions.tolist()])
    for action in actions:
        scenes = world.advance(scenes, action[None])
    np.testing.assert_allclose(scene, scenes[0], atol=1e-3)
    assert np.abs(np.reshape(pixels, (64, 64, 3)) - world.render(np.float32(scene))).max() <= 1


def test_a_one_shot_video_is_made_played_and_deleted(page):
    page.get_by_role("tab", name="Make a video").click()
    page.get_by_label("Prompt", exact=True).fill(f"red {MARKUP}")
    page.get_by_label("Frames").fill("30")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#video-jobs")).to_contain_text(MARKUP)
    video = page.locator("#video-jobs video")
    until(lambda: video.evaluate("video => video.currentTime") > 0)
    assert video.evaluate("video => [video.videoWidth, video.duration]") == [64, 1]
    video.evaluate("video => video.pause()")
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#video-jobs li")).to_have_count(0)


def test_rewind_brings_the_pusher_back(page, server):
    until(lambda: server.stats()["sessions"][0]["marks"])
    start = page.evaluate(PUSHER)
    key = "d" if start[0] < 0.5 else "a"
    page.keyboard.down(key)
    until(lambda: abs(page.evaluate(PUSHER)[0] - start[0]) > 0.1)
    page.keyboard.up(key)

    def is_back():
        page.get_by_role("button", name="Rewind").click()
        return np.abs(np.subtract(page.evaluate(PUSHER), start)).max() < 0.02

    until(is_back)


def test_the_page_asks_for_a_key(browser):
    with Server("--api-key", "sécret/+", "--admin-key", "other") as server, browser.new_page() as page:
        page.goto(str(server.http.base_url))
        page.get_by_label("Key", exact=True).fill("sécret/+")
        page.get_by_role("button", name="Connect").click()
        expect(page.locator("#play-rate")).to_have_text(re.compile(r"\d"))
        expect(page.locator("#memory-total")).to_have_text("needs the admin key")


def test_a_text_model_gets_a_prompt_box(browser, worlds):
    with visit(browser, worlds) as page:
        page.get_by_label("Scene").fill("a cat")
        expect(page.locator("#steer-pad button")).to_have_count(0)
        expect(page.get_by_role("tab", name="Give a task")).to_be_hidden()
        page.get_by_role("button", name="Steer").click()
        expect(page.locator("#steer-chunk")).to_have_text(re.compile(r"\d"))
        page.get_by_label("Scene").fill(MARKUP)
        page.get_by_role("button", name="Steer").click()
        expect(page.locator("#steer-status")).to_have_text(re.compile(rf"“{re.escape(MARKUP)}” applies from chunk \d"))
        assert page.locator("main img").count() == 0
        page.goto("about:blank")
        until(lambda: worlds.stats()["sessions"] == [])


def test_a_game_gets_its_keys_and_mouse_look(browser, worlds):
    def start(world):
        page.get_by_label("World", exact=True).select_option(world)
        expect(page.locator("#steer-status")).to_have_text("Choose a start image to begin.")
        page.steps.clear()
        picture = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": as_file(photo(), "JPEG")}
        page.get_by_label("Start from").set_input_files(picture)
        sent(lambda inputs: True)

    def sent(condition):
        until(lambda: page.title() and any(map(condition, page.steps)))  # Asking the page lets its events arrive.

    with visit(browser, worlds) as page:
        start("universal")
        expect(page.get_by_label("Scene")).to_be_hidden()
        page.keyboard.down("w")
        page.keyboard.press("d")
        sent(lambda inputs: inputs["keyboard"] == [1, 0, 0, 1])
        page.keyboard.up("w")
        box = page.locator("#steer-view").bounding_box()
        page.mouse.move(box["x"] + 50, box["y"] + 200)
        page.mouse.down()
        page.mouse.move(box["x"] + 350, box["y"] + 140)
        sent(lambda inputs: inputs["mouse"] == [0.05, 0.1])
        page.mouse.up()
        start("templerun")
        page.get_by_role("button", name="jump").click()
        sent(lambda inputs: inputs == {"keyboard": [0, 1, 0, 0, 0, 0, 0]})
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert [each["model"] for each in worlds.stats()["sessions"]] == ["templerun"]


def test_a_world_gets_a_picture_a_prompt_keys_and_mouse_look(browser, worlds):
    def sent(condition):
        until(lambda: page.title() and any(map(condition, page.steps)))

    with visit(browser, worlds) as page:
        page.get_by_label("World", exact=True).select_option("lingbot")
        expect(page.locator("#steer-status")).to_have_text("Choose a start image to begin.")
        page.get_by_label("Scene").fill("a street")
        picture = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": as_file(photo(), "JPEG")}
        page.get_by_label("Start from").set_input_files(picture)
        expect(page.locator("#steer-chunk")).to_have_text(re.compile(r"\d"))
        page.keyboard.down("w")
        page.keyboard.down("ArrowRight")
        sent(lambda inputs: inputs["keyboard"] == [1, 0, 0, 0, 0, 0, 0, 1])
        box = page.locator("#steer-view").bounding_box()
        page.mouse.move(box["x"] + 350, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 50, box["y"] + 100)
        sent(lambda inputs: inputs["mouse"] == [0, -2])
        assert [each["model"] for each in worlds.stats()["sessions"]] == ["lingbot"]


def test_images_an_edit_and_audio_are_made(browser, studio):
    def make(model, **fields):
        form.get_by_label("Made by").select_option(model)
        for label, value in {"What to make": MARKUP, "Steps": "2", **fields}.items():
            form.get_by_label(label).fill(value)
        form.get_by_role("button", name="Make").click()

    with visit(browser, studio) as page:
        page.get_by_role("tab", name="Images and audio").click()
        form = page.locator("#create-form")
        images = page.locator("#create-results img")
        make("flux", **{"Size": "64x48", "How many": "2"})
        expect(images).to_have_count(2)
        form.get_by_label("Made by").select_option("klein")
        picture = {"name": "a.png", "mimeType": "image/png", "buffer": as_file(photo(96, 64))}
        form.get_by_label("Images to edit").set_input_files([picture])
        make("klein", **{"Size": "", "How many": ""})
        expect(images).to_have_count(3)
        until(lambda: images.evaluate_all("all => all.map((each) => each.naturalWidth)") == [96, 64, 64])
        make("stable-audio", Seconds="1.5")
        until(lambda: page.locator("audio").evaluate("audio => audio.duration") == 1.5)
        expect(page.locator("#create-results")).to_contain_text(MARKUP)
