"""What storing, moving and recovering a large session costs, and what it does to a small one that steps beside it."""

import argparse

from benchmarks.large_sessions import events, pictures

BY_SIZE = {
    "moves": events.moves,
    "kills": events.kills,
    "small-disk": events.small_disk,
    "persistence": events.persistence,
}
PARTS = [*BY_SIZE, "pictures"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_sessions", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--mib", type=int, action="append", help="a session's size; by default 40, 400 and 4096")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    parts = arguments.parts or PARTS
    sized = [run for name, run in BY_SIZE.items() if name in parts]
    for mib in (arguments.mib or [40, 400, 4096]) if sized else []:
        print(f"sessions of {mib} MiB on {arguments.device}", flush=True)
        for run in sized:
            run(mib, arguments.device)
    if "pictures" in parts:
        print("pictures", flush=True)
        pictures.run(arguments.device)


if __name__ == "__main__":
    main()
