import re

import pytest
from PIL import Image

from tests.page.visiting import MARKUP, expect, go_to, press, visit
from tests.support.servers import until
from tests.support.videos import as_file, decode_mp4, photo, post


def jobs(server):
    return server.http.get("/v1/videos?limit=100").json()["data"]


@pytest.fixture
def videos(page, server):
    """The cards of the view, which has no jobs before and after."""

    def delete_all():
        for job in jobs(server):
            server.http.delete(f"/v1/videos/{job['id']}")

    delete_all()
    go_to(page, "Make a video")
    yield page.locator("#video-jobs li")
    delete_all()


def downloaded(page, card):
    with page.expect_download() as download:
        card.get_by_role("link", name="Download").click()
    return download.value.path()


def test_a_video_is_made_played_downloaded_and_deleted(page, server, videos):
    page.get_by_label("Prompt", exact=True).fill(f"red {MARKUP}")
    page.get_by_label("Frames").fill("30")
    press(page, "Generate")
    expect(videos).to_contain_text(MARKUP)
    until(lambda: videos.locator("video").evaluate("video => video.currentTime") > 0)
    assert decode_mp4(downloaded(page, videos).read_bytes()).shape == (30, 64, 64, 3)
    press(page, "Delete")
    expect(videos).to_have_count(0)
    assert jobs(server) == []


def test_a_double_click_acts_once(page, server, videos):
    post(server, model="puppet", prompt="older")
    page.locator("#video-form").get_by_label("Model").select_option("puppet")
    page.get_by_role("button", name="Generate").dblclick()
    expect(videos.locator("video")).to_have_count(2)
    videos.first.get_by_role("button", name="Delete").click()
    expect(videos).to_have_text([re.compile("older")])
    page.mouse.down(click_count=2)  # The second half of a double click, on the button that has moved there.
    page.mouse.up(click_count=2)
    page.wait_for_timeout(600)
    assert [job["prompt"] for job in jobs(server)] == ["older"]


def test_failed_polls_do_not_stop_it_and_cancel_keeps_a_finished_video(page, server, videos, tmp_path):
    job = post(server, model="puppet", prompt=f"wait for {tmp_path / 'gate'}").json()
    expect(videos.get_by_role("button")).to_have_text("Cancel")
    page.route("**/v1/videos?*", lambda route: route.abort())
    expect(page.locator("#video-note")).to_contain_text("may be out of date")
    (tmp_path / "gate").touch()
    until(lambda: jobs(server)[0]["status"] == "completed")
    press(page, "Cancel")
    expect(page.get_by_role("alert")).to_contain_text("it has been kept")
    page.unroute("**/v1/videos?*")
    expect(videos.get_by_role("link", name="Download")).to_be_visible()
    assert [each["id"] for each in jobs(server)] == [job["id"]]


def test_more_than_a_page_of_videos_can_be_reached_cancelled_and_downloaded(page, server, videos, tmp_path):
    post(server, model="puppet", prompt="the oldest")
    post(server, model="puppet", prompt=f"wait for {tmp_path / 'gate'}")
    for number in range(12):
        post(server, model="puppet", prompt=f"number {number}").raise_for_status()
    expect(videos).to_have_count(12)
    press(page, "Show more")
    expect(videos).to_have_count(14)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    videos.filter(has_text="wait for").get_by_role("button", name="Cancel").click()
    expect(videos.locator("video")).to_have_count(13)
    assert len(decode_mp4(downloaded(page, videos.filter(has_text="the oldest")).read_bytes())) == 2


def test_the_form_is_kept_across_tabs(page, videos):
    form = page.locator("#video-form")
    form.get_by_label("Model").select_option("puppet")
    form.get_by_label("Seed").fill("7")
    go_to(page, "Play")
    go_to(page, "Make a video")
    expect(form.get_by_label("Model")).to_have_value("puppet")
    expect(form.get_by_label("Seed")).to_have_value("7")


def test_sizes_are_refused_and_adjusted_in_the_forms_own_words(browser, studio):
    with visit(browser, studio) as page:
        go_to(page, "Make a video")
        form = page.locator("#video-form")
        form.get_by_label("Size").fill("big")
        press(page, "Generate")
        expect(page.get_by_role("alert")).to_have_text(re.compile("^Size: expected a width and a height, such as"))
        expect(form.get_by_label("Size")).to_be_focused()
        for label, value in {"Size": "70x35", "Frames": "6", "Steps": "900"}.items():
            form.get_by_label(label).fill(value)
        press(page, "Generate")
        expect(page.get_by_role("alert")).to_have_text(re.compile("^Steps: .* 200"))
        form.get_by_label("Steps").fill("2")
        press(page, "Generate")
        card = page.locator("#video-jobs li").first
        expect(card).to_contain_text(re.compile("Size 70x35 became 64x32.* 6 frames became 5"))


def test_images_an_edit_and_audio_are_made_and_outlast_a_reload(browser, studio):
    def fill(model, **fields):
        form.get_by_label("Made by").select_option(model)
        for label, value in {"What to make": MARKUP, "Steps": "2", **fields}.items():
            form.get_by_label(label).fill(value)

    with visit(browser, studio) as page:
        go_to(page, "Images and audio")
        form = page.locator("#create-form")
        cards = page.locator("#create-results li")
        images = cards.locator("img")
        fill("flux", **{"Size": "70x50", "How many": "2"})
        form.get_by_role("button", name="Make").dblclick()
        expect(images).to_have_count(2)
        expect(cards.first).to_contain_text(re.compile(r"Size 70x50 became \d+x48"))
        fill("klein", **{"Size": "", "How many": ""})
        picture = {"name": "a.png", "mimeType": "image/png", "buffer": as_file(photo(96, 64))}
        form.get_by_label("Images to edit").set_input_files([picture])
        press(page, "Make")
        go_to(page, "Play")
        go_to(page, "Images and audio")
        expect(form.get_by_label("Made by")).to_have_value("klein")
        expect(images).to_have_count(3)
        fill("stable-audio", Seconds="1.5")
        press(page, "Make")
        expect(cards.locator("audio")).to_have_count(1)

        page.reload()
        expect(cards).to_have_count(4)
        until(lambda: page.locator("audio").evaluate("audio => audio.duration") == 1.5)
        expect(cards.first).to_contain_text(MARKUP)
        assert Image.open(downloaded(page, cards.nth(1))).size == (96, 64)
        cards.first.get_by_role("button", name="Delete").click()
        expect(cards).to_have_count(3)
        page.reload()
        expect(cards).to_have_count(3)

        fill("flux", Size="1024x1024", Steps="200")
        press(page, "Make")
        until(lambda: studio.stats()["jobs"])
        press(page, "Cancel")
        until(lambda: not studio.stats()["jobs"])
        expect(cards).to_have_count(3)
