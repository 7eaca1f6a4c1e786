"""Batching within one task: several pieces of work advance together, and their offered calls run as one."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing
from typing import Generic

from worldsvc.slices import Offer, Slices, T


class LockStep(Generic[T]):
    def __init__(self) -> None:
        self.has_met_an_offer = False

    def run(self, works: Sequence[Slices[T]]) -> Slices[list[T]]:
        results: dict[int, T] = {}
        with ExitStack() as stack:
            unfinished = {number: stack.enter_context(closing(work)) for number, work in enumerate(works)}
            while unfinished:
                by_kind: dict[Hashable, list[Offer]] = defaultdict(list)
                for number, work in list(unfinished.items()):
                    try:
                        while not isinstance(pause := next(work), Offer):
                            yield pause
                        by_kind[pause.kind].append(pause)
                        self.has_met_an_offer = True
                    except StopIteration as stop:
                        results[number] = stop.value
                        del unfinished[number]
                for offers in by_kind.values():
                    yield from _run_together(offers)
        return [results[number] for number in range(len(works))]


def _run_together(offers: list[Offer]) -> Slices[None]:
    """A single offer is left as it is, and its work then makes the call itself."""
    if len(offers) > 1:
        results = yield from offers[0].together([offer.argument for offer in offers])
        for offer, result in zip(offers, results, strict=True):
            offer.result.append(result)
