"""The same world goes on, whatever happens to the server, the link or the page."""

import re
from urllib.parse import urlsplit

import pytest

from testkit.link import slow_link
from tests.page.visiting import NUMBER, chunk_shown, expect, go_to, play, press, pusher, session_ids, visit
from tests.support.outages import Relay
from tests.support.servers import until


def goes_on(page, server, world):
    chunk_shown(page, after=server.session(world)["steps"])
    start = pusher(page)[0]
    page.keyboard.press("d" if start < 0.5 else "a")
    until(lambda: abs(pusher(page)[0] - start) > 0.02)
    assert session_ids(server) == [world]


def test_a_killed_server(browser, mortal):
    with visit(browser, mortal) as page:
        play(page)
        (world,) = session_ids(mortal)
        seen = chunk_shown(page, after=3)
        page.evaluate("window.isTheSameLoad = true")
        with mortal.down():
            expect(page.locator("#status")).to_have_text("Reconnecting…")
            expect(page.locator("#play-state")).to_have_text("Reconnecting…")
            expect(page.locator("#play-rate")).to_have_text("–")  # noqa: RUF001
            for tab, button in {"Give a task": "Run", "Make a video": "Generate", "Play": "Fork"}.items():
                go_to(page, tab)
                press(page, button)
                expect(page.get_by_role("alert")).to_contain_text("There is no connection to the server")
            go_to(page, "Memory")
            expect(page.locator("#memory-total")).to_contain_text("out of date")
        expect(page.locator("#memory-total")).to_contain_text("in sessions")
        assert mortal.session(world)["steps"] > seen
        go_to(page, "Play")
        goes_on(page, mortal, world)
        with mortal.down():
            expect(page.locator("#play-state")).to_have_text("Reconnecting…")
        goes_on(page, mortal, world)
        expect(page.locator("#play-rate")).to_have_text(NUMBER)
        assert page.evaluate("window.isTheSameLoad")


@pytest.mark.parametrize("fault", ["cut", pytest.param("silence", marks=pytest.mark.slow)])
def test_a_lost_socket(browser, server, fault):
    with Relay(server.port) as relay, visit(browser, relay) as page:
        play(page)
        (world,) = session_ids(server)
        getattr(relay, fault)()
        until(lambda: page.title() and [message["type"] for message in page.sent].count("stream") == 2)
        goes_on(page, server, world)


def test_a_reload_another_tab_and_another_window(page, server):
    play(page)
    (world,) = session_ids(server)
    page.reload()
    goes_on(page, server, world)
    go_to(page, "Make a video")
    until(lambda: not server.session(world)["streaming"])
    go_to(page, "Play")
    goes_on(page, server, world)

    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("#play-state")).to_have_text("Paused")
    play(other)
    goes_on(other, server, world)
    press(other, "Pause")
    expect(page.locator("#play-state")).to_have_text("Paused")


@pytest.mark.slow
@pytest.mark.parametrize("button", ["Play", pytest.param("Fork", marks=pytest.mark.long)])
def test_a_reload_before_the_reply_finds_the_new_world(browser, server, button):
    with slow_link(server.url, round_trip=1) as url, visit(browser, urlsplit(url)) as page:
        expect(page.locator("#play-state")).to_have_text("Press Play to begin.")
        if button == "Fork":
            play(page)
        before = session_ids(server)
        press(page, button)
        made = until(lambda: set(session_ids(server)) - set(before))
        page.reload()
        expect(page.locator("#play-world")).to_have_value(made.pop())
        assert len(session_ids(server)) == len(before) + 1


@pytest.mark.slow
def test_play_goes_on_with_a_world_that_is_still_being_attached(browser, server):
    with slow_link(server.url, round_trip=0.6) as url, visit(browser, urlsplit(url)) as page:
        play(page)
        press(page, "Pause")
        page.reload()
        play(page)
        assert "reset" not in [message["type"] for message in page.sent]


def test_the_browser_asks_again_for_every_file(server):
    for path in ("/", "/static/page/main.js", "/static/worldsvc.js"):
        assert server.http.get(path).headers["cache-control"] == "no-cache"


def test_a_world_that_ended_while_the_page_was_away_is_said_to_be_gone(page, server):
    play(page)
    address = page.url
    page.goto("about:blank")
    server.close_sessions()
    page.goto(address)
    expect(page.get_by_role("alert")).to_have_text(re.compile("This world has ended"))
    assert session_ids(server) == []
    play(page)


def test_a_form_is_not_submitted_by_the_browser_even_without_its_script(browser, server):
    with visit(browser, server) as page:
        page.route("**/main.js", lambda route: route.fulfill(body="", content_type="text/javascript"))
        page.reload()
        requests = []
        page.on("request", lambda request: request.is_navigation_request() and requests.append(request))
        page.evaluate("for (const form of document.forms) form.submit()")
        page.wait_for_timeout(200)
        assert requests == []
