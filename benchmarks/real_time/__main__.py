"""Robots over slow links, streams that want too much, readers that are too slow, and the wait for an input's frame."""

import argparse
from pathlib import Path

from benchmarks.real_time import dreamzero, input_to_frame, overload, readers, tabletop
from testkit.dreamzero import CHECKPOINT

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
    parser.add_argument("--checkpoint", default=CHECKPOINT, help="of DreamZero; by default the tests' tiny one")
    parser.add_argument("--recording", type=Path, help="a folder with one MP4 file for each of DROID's cameras")
    parser.add_argument(
        "--delays", type=float, nargs="+", default=[0, 0.4, 0.8], help="the seconds added for DreamZero"
    )
    parser.add_argument("--slowdown", type=float, default=1, help="of its clock, for a device that is too slow for it")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    for name in arguments.parts or PARTS:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
