"""A disk that reads and writes no tensor until the test lets it."""

import threading

from worldsvc.storage.tensor_files import TensorFiles


class SlowDisk:
    def __init__(self, monkeypatch):
        self.reached = threading.Event()
        self._free = threading.Event()
        self._free.set()
        for name in ("_write_file", "read_into", "read"):
            monkeypatch.setattr(TensorFiles, name, self._held(getattr(TensorFiles, name)))

    def __enter__(self):
        self.reached.clear()
        self._free.clear()

    def __exit__(self, *error):
        self._free.set()

    def _held(self, method):
        def run(*arguments):
            assert threading.current_thread() is not threading.main_thread()
            self.reached.set()
            self._free.wait()
            return method(*arguments)

        return run
