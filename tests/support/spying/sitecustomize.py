"""Makes a server log its decoding and its work on the disk, and lets a test hold either up."""

import importlib.machinery
import json
import os
import runpy
import sys
import threading
import time
from pathlib import Path


def note(folder, event, subject):
    with (folder / "events").open("a") as log:
        is_on_loop = threading.current_thread() is threading.main_thread()
        log.write(json.dumps([event, subject, is_on_loop]) + "\n")
    while (folder / f"hold-{event}").exists():
        time.sleep(0.01)


def spy(folder):
    from PIL import ImageFile

    real_load = ImageFile.ImageFile.load
    real_fsync = os.fsync

    def load(image):
        if image.tile and image.width * image.height > 1 << 20:
            note(folder, "decode" if image.width >= 3000 else "decode camera", image.width)
        return real_load(image)

    def fsync(descriptor):
        note(folder, "sync", str(Path(f"/proc/self/fd/{descriptor}").readlink()))
        real_fsync(descriptor)

    def audit(event, arguments):
        if event == "os.rename":
            note(folder, "rename", str(arguments[1]))
        elif event in ("os.remove", "shutil.rmtree"):
            note(folder, "delete", str(arguments[0]))

    ImageFile.ImageFile.load = load
    os.fsync = fsync
    sys.addaudithook(audit)


if "serve" in sys.orig_argv:
    spy(Path(os.environ["WORLDSVC_TEST_SPY"]))

# This file hides the one that makes test servers start quickly.
others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    runpy.run_path(hidden.origin)
