"""Start each family at its released size on simulated cards, fill each card with sessions, and count a steady step.

It fails if the sessions that were admitted do not all fit, if `worldsvc plan` gives another number, or if a slice
copies much to or from the host or the disk.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import sys
from pathlib import Path

import torch

from benchmarks.real_size import tables
from benchmarks.real_size.cases import CARDS, STEPS, Case
from benchmarks.real_size.measuring import Result, measure

# They take seconds to import, so that is done once, before the processes are forked.
_PRELOADED = (
    "benchmarks.random_models.released",
    "transformers.models.clip.modeling_clip",
    "transformers.models.umt5.modeling_umt5",
)


def measure_all(cases: list[Case], processes: int) -> list[Result]:
    results = []
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
        for result in pool.imap(measure, cases):
            results.append(result)
            print(f"{len(results)} of {len(cases)}: {result.case.family} on {result.case.card:g} GB", file=sys.stderr)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--card", nargs="+", type=float, default=list(CARDS), help="24, 32, 48 or 80; others are GiB")
    parser.add_argument("--option", nargs="+", default=[], metavar="NAME=VALUE", help="as for worldsvc serve")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings, such as fp8=true")
    parser.add_argument("--by-line", action="store_true", help="show which lines of code cause the counts")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 4))
    arguments = parser.parse_args()
    options = tuple(arguments.option)
    settings = tuple(arguments.set)
    cases = [Case(family, card, options, settings) for family in arguments.family for card in arguments.card]

    sys.path.append(str(Path(__file__).parents[1] / "random_models/plugin"))
    logging.disable(logging.WARNING)  # The results say what went wrong.
    for module in _PRELOADED:
        importlib.import_module(module)
    torch.set_num_threads(1)
    results = measure_all(cases, arguments.processes)

    print(tables.sizing(results), tables.steps(results), tables.copies(results), sep="\n\n", end="\n\n")
    for result in results:
        if arguments.by_line:
            print(tables.by_line(result))
        for problem in filter(None, [result.refusal, *result.faults]):
            print(f"{result.case.family} on {result.case.card:g} GB: {problem}")
    sys.exit(any(result.faults for result in results))


if __name__ == "__main__":
    main()
