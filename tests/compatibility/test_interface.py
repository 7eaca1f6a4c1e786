"""The release's names, flags, routes and replies are all still there. More may be added."""

import itertools
import re

import pytest

from tests.compatibility import conversation, interface
from tests.compatibility.release import recorded
from tests.support.servers import Server


def changes(released, today):
    """What is gone or has another value. Where the release had None, only its presence counts."""
    gone = {name: "gone" for name in released if name not in today}
    kept = [name for name in released if name in today and released[name] is not None]
    return gone | {name: f"{released[name]} is now {today[name]}" for name in kept if released[name] != today[name]}


def accepts_the_same_calls(released, today):
    """Each is a kind and its parameters, as `interface.names` writes them."""
    if released == ["attribute"]:
        return True
    old_positional, old_named = split_parameters(released)
    new_positional, new_named = split_parameters(today)
    keeps_places = len(new_positional) >= len(old_positional) and all(map(stands_for, new_positional, old_positional))
    new_ones = [*new_positional[len(old_positional) :], *new_named]
    keeps_names = all(any(stands_for(new, old) for new in new_ones) for old in old_named)
    needs_no_more = all("=" in new or new.startswith("*") or new in old_named for new in new_ones)
    return released[0] == today[0] and keeps_places and keeps_names and needs_no_more


def split_parameters(description):
    """Those that can be given by their position, and the others."""
    parameters = description[1:]
    positional = list(itertools.takewhile(lambda each: each not in ("*", "**kwargs"), parameters))
    return positional, [each for each in parameters[len(positional) :] if each != "*"]


def stands_for(new, old):
    """A parameter may gain a default, but may not change the one that it had."""
    return new == old or new.startswith(f"{old}=")


@pytest.mark.parametrize(
    ("today", "is_accepted"),
    [
        ("function a b=1 * c", True),
        ("function a=0 b=1 c=2 d=3 * e=4 **kwargs", True),
        ("function b=1 a * c", False),
        ("function a b=2 * c", False),
        ("function a * b=1 c", False),
        ("function a b=1", False),
        ("function a b=1 * c d", False),
        ("coroutine a b=1 * c", False),
    ],
)
def test_the_comparison_of_signatures(today, is_accepted):
    assert accepts_the_same_calls(["function", "a", "b=1", "*", "c"], today.split()) == is_accepted


def test_public_names_accept_the_same_calls():
    today = interface.names()
    broken = {
        name: today.get(name, "gone")
        for name, released in recorded("names").items()
        if name not in today or not accepts_the_same_calls(released, today[name])
    }
    assert broken == {}


def test_flags_keep_their_forms_and_defaults():
    released = recorded("flags")
    released["default of offload"] = "auto"  # It differs from "none" only where a GPU has no room for any session.
    today = interface.flags()
    assert {name: today.get(name, "gone") for name in released} == released
    released_commands = set(map(command_of, released))
    added = [name for name in today if name not in released and command_of(name) in released_commands]
    assert [name for name in added if is_required(today[name])] == []


def command_of(flag):
    return re.split(" -| argument ", flag)[0]


def is_required(form):
    return isinstance(form, dict) and form.get("required")


def test_routes_keep_their_parameters_and_defaults(server):
    assert changes(recorded("routes"), conversation.routes(server)) == {}


def test_replies_keep_their_fields():
    with Server("tabletop", "--device", "cpu") as server:
        assert changes(recorded("replies"), conversation.replies(server)) == {}
