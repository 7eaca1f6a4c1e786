"""A real server that tells what it decodes, syncs, renames and deletes, and that a test can hold up at any of those."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.servers import Server


class Event(NamedTuple):
    kind: str
    subject: str | int  # A path, or a picture's width.
    is_on_loop: bool


class SpiedServer(Server):
    def __init__(self, *arguments):
        self._spy_folder = tempfile.TemporaryDirectory()
        self._events = Path(self._spy_folder.name, "events")
        self.forget_events()
        plugins = [Path(__file__).with_name("spying")]
        super().__init__(*arguments, plugins=plugins, WORLDSVC_TEST_SPY=self._spy_folder.name)

    def __exit__(self, *error):
        super().__exit__(*error)
        self._spy_folder.cleanup()

    def events(self, *kinds):
        whole_lines = self._events.read_text().split("\n")[:-1]
        events = [Event(*json.loads(line)) for line in whole_lines]
        return [event for event in events if event.kind in kinds]

    def forget_events(self):
        self._events.write_text("")

    @contextlib.contextmanager
    def holding(self, kind):
        """Whichever thread comes to such an event waits there until the block ends."""
        hold = self._events.with_name(f"hold-{kind}")
        hold.touch()
        try:
            yield
        finally:
            hold.unlink()
