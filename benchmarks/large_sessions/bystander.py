"""A small session that takes steps of 28 ms without pause, and prints when each began and ended."""

import sys
import time

from worldsvc.client import Client

if __name__ == "__main__":
    with Client(sys.argv[1]) as client:
        session = client.open(model="rolling")
        while True:
            started = time.monotonic()
            session.step(slices=4, slice_ms=7)
            print(started, time.monotonic(), flush=True)
