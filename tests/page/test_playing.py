import re

import numpy as np
import pytest

from tests.page.visiting import (
    MARKUP,
    NUMBER,
    PHOTO,
    chunk_shown,
    expect,
    fix_next_scene,
    go_to,
    play,
    press,
    pusher,
    session_ids,
    visit,
    wait_for_input,
    walk_into,
)
from tests.support.servers import PLUGIN, Server, until

# Notes the pusher's place in every picture that reaches the canvas.
WATCH_THE_CANVAS = """async () => {
  const { findPusher } = await import("./static/world.js");
  const context = document.getElementById("play-view").getContext("2d");
  const put = context.putImageData.bind(context);
  window.places = [];
  context.putImageData = (image, ...at) => {
    places.push(findPusher(image.data.filter((_, index) => index % 4 < 3)));
    put(image, ...at);
  };
}"""
HAS_VISIBLE_FOCUS = "getComputedStyle(document.activeElement).outlineStyle === 'solid'"
UNLABELLED = "[...document.querySelectorAll('input, select')].filter((each) => !each.labels.length).length"


def move_away(page, start):
    key = "d" if start[0] < 0.5 else "a"
    page.keyboard.down(key)
    until(lambda: abs(pusher(page)[0] - start[0]) > 0.15)
    page.keyboard.up(key)


def is_near(place, other, within=0.02):
    return np.abs(np.subtract(place, other)).max() < within


def test_no_session_is_opened_until_play_begins(page, server):
    expect(page.locator("#play-state")).to_have_text("Press Play to begin.")
    for tab in ("Give a task", "Make a video", "Memory", "Play"):
        go_to(page, tab)
    assert session_ids(server) == []
    play(page)
    assert len(session_ids(server)) == 1
    press(page, "End")
    until(lambda: session_ids(server) == [])


def test_keys_and_the_pointer_move_the_pusher(page):
    play(page)
    for axis, keys in enumerate([("ArrowRight", "a"), ("s", "ArrowUp")]):
        start = pusher(page)[axis]
        key, sign = (keys[0], 1) if start < 0.5 else (keys[1], -1)
        page.keyboard.down(key)
        until(lambda axis=axis, start=start, sign=sign: sign * (pusher(page)[axis] - start) > 0.05)
        page.keyboard.up(key)
    expect(page.locator("#play-latency")).to_have_text(re.compile(r"\d+ ms"))
    box = page.locator("#play-view").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    until(lambda: is_near(pusher(page), [0.5, 0.5], 0.04))


def test_each_brief_tap_makes_a_small_move(page):
    play(page)
    for _ in range(4):
        start = pusher(page)[0]
        page.keyboard.press("d" if start < 0.5 else "a")
        until(lambda start=start: abs(pusher(page)[0] - start) > 0.02)
        chunk_shown(page, after=chunk_shown(page) + 3)
        assert abs(pusher(page)[0] - start) < 0.25


def test_with_a_slow_model_each_tap_counts_for_exactly_one_chunk(browser):
    script = """async () => {
      const { Client, Controls } = await import("./static/worldsvc.js");
      const session = await (await Client.connect(location.href)).open({ mode: "keys" });
      const stream = await session.stream({ fps: 0 });
      const controls = new Controls(stream, document.createElement("canvas"));
      const shades = [];
      stream.addEventListener("taken", () => {
        for (const code of ["KeyD", "KeyA"]) {
          controls.press(code);
          controls.release(code);
        }
      }, { once: true });
      for await (const chunk of stream) if (shades.push(chunk.frames[0].data[0]) === 6) return shades;
    }"""
    with Server(PLUGIN / "metronome_model") as server, visit(browser, server) as page:
        assert [shade for shade in page.evaluate(script) if shade != 100] == [101, 99]


def test_a_refused_photo_leaves_the_world_as_it_is(browser, worlds):
    with visit(browser, worlds) as page:
        walk_into(page, "universal")
        (before,) = session_ids(worlds)
        page.get_by_label("Start from").set_input_files(PHOTO | {"buffer": b"not a picture"})
        expect(page.get_by_role("alert")).to_have_text(re.compile("This picture cannot be used: the bytes are not a"))
        chunk_shown(page, after=worlds.session(before)["steps"])
        assert session_ids(worlds) == [before]


def test_a_new_scene_is_one_clean_change_also_after_an_error(page, server):
    play(page)
    (first,) = session_ids(server)
    page.evaluate(WATCH_THE_CANVAS)
    chunk_shown(page, after=chunk_shown(page) + 1)
    fix_next_scene(page, [0, 0, 1, 1, 0, 1, 1, 0])
    press(page, "New scene")
    until(lambda: sum(is_near(place, [0.115, 0.115]) for place in page.evaluate("places")) > 12)
    is_new = [is_near(place, [0.115, 0.115]) for place in page.evaluate("places")]
    assert is_new == sorted(is_new)
    assert session_ids(server) == [first]

    server.close_sessions()
    expect(page.get_by_role("alert")).to_have_text(re.compile("This world has ended: .* closed by an administrator"))
    press(page, "New scene")
    chunk_shown(page)
    expect(page.locator("#problem")).to_be_hidden()
    assert len(session_ids(server)) == 1


def test_mark_rewind_and_fork(page, server):
    play(page)
    start = pusher(page)
    move_away(page, start)
    press(page, "Rewind")
    until(lambda: is_near(pusher(page), start))

    move_away(page, start)
    chunk_shown(page, after=chunk_shown(page) + 3)
    marked = pusher(page)
    press(page, "Mark")
    expect(page.locator("#play-note")).to_contain_text("Marked at chunk")
    move_away(page, marked)
    press(page, "Rewind")
    until(lambda: is_near(pusher(page), marked))

    press(page, "Fork")
    expect(page.locator("#play-world option")).to_have_text(["World 1", "World 2"])
    chunk_shown(page)
    move_away(page, marked)
    page.locator("#play-world").select_option(label="World 1")
    until(lambda: is_near(pusher(page), marked))
    assert sorted(session["streaming"] for session in server.stats()["sessions"]) == [False, True]


def test_the_last_seconds_are_saved_as_a_clip(page):
    play(page)
    move_away(page, pusher(page))
    chunk_shown(page, after=8)
    with page.expect_download() as download:
        press(page, "Save clip")
    with pytest.importorskip("av").open(str(download.value.path())) as container:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
    assert len(frames) > 8 and frames[0].shape == (64, 64, 3)
    assert np.abs(frames[-1] - frames[0]).max() > 100


def test_it_works_by_keyboard_alone(page, server):
    def tab_to(name, key="Tab"):
        target = page.get_by_role("button", name=name, exact=True)
        for _ in range(30):
            page.keyboard.press(key)
            assert page.evaluate(HAS_VISIBLE_FOCUS)
            if target.evaluate("button => button === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail(f"{name} cannot be reached")

    expect(page.locator("#play-state")).to_have_text("Press Play to begin.")
    tab_to("Play")
    chunk_shown(page)
    tab_to("D → x +")
    wait_for_input(page, lambda inputs: inputs["actions"] == [[0.6, 0]] * 4)
    tab_to("Fork")
    until(lambda: len(session_ids(server)) == 2)
    page.get_by_role("tab", name="Play").focus()
    page.keyboard.press("ArrowRight")
    tab_to("Run")
    expect(page.locator("#task-outcome")).to_contain_text("reach the red disc")
    assert page.evaluate(UNLABELLED) == 0


@pytest.mark.parametrize("size", [(1366, 657), (844, 390), (667, 320), (360, 640)], ids=str)
def test_the_picture_and_the_controls_are_both_in_view(browser, server, worlds, size):
    def check(selector):
        for each in page.locator(selector).all():
            expect(each).to_be_in_viewport(ratio=0.99, timeout=2000)
        assert page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]") == list(size)

    viewport = dict(zip(("width", "height"), size, strict=True))
    with visit(browser, server, viewport=viewport) as page:
        expect(page.locator("#play-pad button")).to_have_count(4)
        check("#play-view, #play-pad button, #play .buttons button, #status")
        assert page.locator("#play-view").bounding_box()["height"] > 0.35 * size[1]
        go_to(page, "Give a task")
        check("#task canvas, #task button")
        for tab in ("Make a video", "Memory"):
            go_to(page, tab)
            assert page.evaluate("document.querySelector('main').scrollWidth") == size[0]
    with visit(browser, worlds, viewport=viewport) as page:
        walk_into(page, "lingbot")
        expect(page.locator("#play-pad button")).to_have_count(8)
        check("#play-view, #play-pad button, #play .buttons button")


def test_a_text_model_gets_a_prompt_box(browser, worlds):
    with visit(browser, worlds) as page:
        page.get_by_label("Scene").fill("a cat")
        expect(page.locator("#play-pad button")).to_have_count(0)
        expect(page.get_by_role("tab", name="Give a task")).to_be_hidden()
        press(page, "Steer")
        expect(page.locator("#play-chunk")).to_have_text(NUMBER)
        page.get_by_label("Scene").fill(MARKUP)
        press(page, "Steer")
        expect(page.locator("#play-note")).to_have_text(re.compile(rf"“{re.escape(MARKUP)}” applies from chunk \d"))
        page.reload()
        expect(page.get_by_label("Scene")).to_have_value(MARKUP)
        assert page.locator("main img").count() == 0


def drag(page, right, up):
    box = page.locator("#play-view").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + right, y - up)
    page.mouse.up()


def test_a_game_gets_its_keys_and_mouse_look(browser, worlds):
    with visit(browser, worlds) as page:
        walk_into(page, "universal")
        expect(page.get_by_label("Scene")).to_be_hidden()
        page.keyboard.down("w")
        page.keyboard.press("d")
        wait_for_input(page, lambda inputs: inputs["keyboard"] == [1, 0, 0, 1])
        page.keyboard.up("w")
        drag(page, right=300, up=60)
        wait_for_input(page, lambda inputs: inputs["mouse"] == [0.05, 0.1])
        page.sent[:] = page.sent[[each.get("inputs", {}).get("mouse") for each in page.sent].index([0.05, 0.1]) :]
        wait_for_input(page, lambda inputs: inputs == {"keyboard": [0, 0, 0, 0], "mouse": [0, 0]})

        walk_into(page, "templerun")
        page.get_by_role("button", name="jump").click()
        wait_for_input(page, lambda inputs: inputs == {"keyboard": [0, 1, 0, 0, 0, 0, 0]})
        streaming = {each["model"]: each["streaming"] for each in worlds.stats()["sessions"]}
        assert streaming == {"universal": False, "templerun": True}


def test_a_world_gets_a_picture_a_prompt_keys_and_mouse_look(browser, worlds):
    with visit(browser, worlds) as page:
        walk_into(page, "lingbot")
        page.keyboard.down("w")
        page.keyboard.down("ArrowRight")
        wait_for_input(page, lambda inputs: inputs["keyboard"] == [1, 0, 0, 0, 0, 0, 0, 1])
        drag(page, right=-300, up=0)
        wait_for_input(page, lambda inputs: inputs["mouse"] == [0, -2])
