import re

import numpy as np

from testkit.tabletop import held_directions
from tests.page.visiting import MARKUP, expect, fix_next_scene, go_to, press, session_ids
from tests.support.servers import until
from worldsvc.adapters.tabletop import world
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.sdk.wan import PromptTokenizer


def run(page, task):
    page.get_by_label("Task", exact=True).fill(task)
    press(page, "Run")


def lay_out(page):
    go_to(page, "Give a task")
    fix_next_scene(page, [0.5, 0.5, 0, 0, 1, 0, 0.5, 1])  # The pusher has a free way to each disc.
    press(page, "New scene")


def test_a_task_is_carried_out_and_leaves_no_session(page, server):
    lay_out(page)
    assert session_ids(server) == []
    run(page, f"reach the blue disc {MARKUP}")
    expect(page.locator("#task-outcome")).to_have_text(f"“reach the blue disc {MARKUP}”: reached the blue disc.")
    assert page.locator("main img").count() == 0
    until(lambda: session_ids(server) == [])


def test_with_two_colours_it_tells_which_disc_the_model_has_reached(page):
    colours = ["red", "green", "blue"]
    for task in ("reach the blue disc, not red", "reach the green disc, not blue"):
        lay_out(page)
        page.sent.clear()
        run(page, task)
        outcome = page.locator("#task-outcome")
        expect(outcome).to_have_text(re.compile("reached the|out of time"))
        last_seen = [message for message in page.sent if message["type"] == "step"][-1]["inputs"]["state"]
        nearest = np.linalg.norm(np.subtract([[0.13, 0.13], [0.87, 0.13], [0.5, 0.87]], last_seen), axis=1).argmin()
        assert f"the {colours[nearest]} disc." in outcome.text_content()


def test_a_task_that_the_model_would_cut_is_refused_with_the_limit(page, server):
    tokenize = PromptTokenizer(TabletopAdapter.built_in / "tokenizer.json", 1000)
    longest = "please, " * 13 + "now reach the red disc"
    assert len(tokenize(longest)) == 32
    go_to(page, "Give a task")
    run(page, longest + "!")
    expect(page.get_by_role("alert")).to_have_text(re.compile("reads only 31 words .* this task has 32"))
    run(page, "red " * 500)
    expect(page.get_by_role("alert")).to_have_text(re.compile("this task has 500"))
    assert session_ids(server) == []
    run(page, longest)
    expect(page.locator("#task-outcome")).to_contain_text(longest)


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
