import re

import pytest

from testkit.running_cases import saved_pipeline
from tests.page.visiting import MARKUP, chunk_shown, expect, go_to, play, press, session_ids, visit
from tests.support.outages import MortalServer
from tests.support.servers import PUPPET, Server, until
from tests.support.videos import as_file, photo
from worldsvc.client import Client

USER = "sécret/+"


def sign_in(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    press(page, "Sign in")


@pytest.mark.slow
def test_a_wrong_key_signing_out_and_the_admin_key(browser, tmp_path):
    saved_pipeline("flux", tmp_path)
    keys = ["--api-key", USER, "--api-key", "other", "--admin-key", "admin"]
    with Server("tabletop", tmp_path / "flux", *keys) as server, visit(browser, server) as page:
        server.http.headers["Authorization"] = "Bearer admin"
        reason = page.locator("#key-reason")
        expect(reason).to_have_text("This server needs a key.")
        sign_in(page, "wrong")
        expect(reason).to_have_text("The server does not know this key.")
        sign_in(page, f" {USER} ")
        play(page)
        expect(page.get_by_role("tab", name="Memory")).to_be_hidden()
        go_to(page, "Make a video")
        press(page, "Generate")
        expect(page.locator("video")).to_have_count(1)
        go_to(page, "Images and audio")
        for label, value in {"What to make": "a secret", "Size": "64x64", "Steps": "1"}.items():
            page.locator("#create-form").get_by_label(label).fill(value)
        press(page, "Make")
        expect(page.locator("#create-results img")).to_have_count(1)

        press(page, "Sign out")
        expect(reason).to_have_text("This server needs a key.")
        assert session_ids(server) == []
        assert page.evaluate("localStorage.length + sessionStorage.length") == 0
        sign_in(page, "other")
        go_to(page, "Make a video")
        expect(page.locator("#video-note")).to_have_text("Your videos will appear here.")
        expect(page.locator(".results li")).to_have_count(0)
        expect(page.get_by_label("What to make")).to_have_value("")

        press(page, "Admin key")
        sign_in(page, USER)
        expect(reason).to_have_text("That is not the admin key.")
        sign_in(page, "admin")
        expect(page.locator("#memory-total")).to_contain_text("in sessions")

        press(page, "Sign out")
        expect(reason).to_have_text("This server needs a key.")
        sign_in(page, USER)
        go_to(page, "Make a video")
        expect(page.locator("video")).to_have_count(1)
        expect(page.locator("#create-results li")).to_have_count(0)


@pytest.mark.slow
def test_a_key_that_is_removed_is_asked_for_again(browser, tmp_path):
    with MortalServer(tmp_path, "tabletop") as server, visit(browser, server) as page:
        play(page)
        with server.down("--api-key", "new"):
            pass
        expect(page.locator("#key-reason")).to_have_text("This server needs a key.")
        expect(page.locator("#play")).to_be_hidden()
        sign_in(page, "new")
        play(page)
        chunk_shown(page, after=1)


def test_the_largest_session_is_found_and_closed(browser):
    keys = ["--api-key", "alice", "--api-key", "bob", "--admin-key", "admin"]
    with (
        Server("tabletop", PUPPET, *keys) as server,
        Client(server.url, "alice") as alice,
        Client(server.url, "bob") as bob,
        visit(browser, server) as page,
    ):
        small = alice.open(model="puppet")
        small.step()
        large = bob.open(image=as_file(photo()))
        large.step(actions=[[0, 0]] * 4)
        sign_in(page, "admin")
        go_to(page, "Memory")
        rows = page.locator("#sessions tr")
        expect(rows).to_have_text([re.compile(large.id), re.compile(small.id)])
        cells = rows.first.get_by_role("cell")
        expect(cells.nth(2)).to_have_text(re.compile(r"[\d.]+ [KM]iB"))
        expect(cells.nth(3)).to_have_text(bob.sessions()[0]["owner"])
        expect(page.locator("#devices")).to_contain_text(
            re.compile(r"\d+% of its time is committed.*disk[\d.]+ [KM]iB")
        )

        rows.first.locator("summary").click()
        expect(rows.first).to_contain_text("vae_decoder_cache")
        large.step(actions=[[0, 0]] * 4)
        expect(cells.nth(6)).to_have_text("2")
        expect(rows.first.locator("summary")).to_be_focused()
        press(page, "Memory")
        expect(rows).to_have_text([re.compile(small.id), re.compile(large.id)])

        page.on("dialog", lambda dialog: dialog.accept())
        press(page, f"Close {large.id}")
        expect(rows).to_have_count(1)
        until(lambda: bob.sessions() == [])


def test_a_sessions_id_stays_text(page, server):
    with server.robot("/?model=puppet") as robot:
        robot.infer(MARKUP)
    go_to(page, "Memory")
    expect(page.locator("#sessions")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0
