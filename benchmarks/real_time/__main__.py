"""Robots over slow links, streams that want too much, readers that are too slow, and the wait for an input's frame."""

import argparse
from pathlib import Path

from benchmarks.real_time import dreamzero, input_to_frame, overload, readers, tabletop

PARTS = {
    "tabletop": tabletop.run,
    "dreamzero": dreamzero.run,
    "overload": overload.run,
    "readers": readers.run,
    "input-to-frame": input_to_frame.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_time", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--episodes", type=int, default=50, help="of tabletop, for each link")
    parser.add_argument("--first-seed", type=int, default=1_000_000)
    parser.add_argument("--checkpoint", help="of DreamZero, for DROID's cameras")
    parser.add_argument("--recording", type=Path, help="a folder with one MP4 file for each of those cameras")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    for name in arguments.parts or PARTS:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
