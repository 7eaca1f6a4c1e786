"""Long work is a generator that yields wherever other work may run."""

from collections.abc import Callable, Generator, Hashable
from concurrent import futures
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Offer:
    """A call that can be batched with others of its `kind`. The scheduler may also let it run alone."""

    kind: Hashable
    argument: Any
    together: Callable[[list[Any]], "Slices[list[Any]]"]  # Runs a batch: from the arguments to the results.
    result: list[Any] = field(default_factory=list)  # Empty unless the call ran in a batch.


@dataclass(frozen=True)
class Waiting:
    """The task cannot go on before `future` is done. It gives up its turn at the device, so others need not wait."""

    future: futures.Future[Any]


class Turn(Enum):
    """A task yields one of these before it computes. Without a turn it may only keep books."""

    TAKE = auto()  # Behind the tasks that have one. A task that has its turn keeps it.
    GIVE_WAY = auto()  # Behind them, even if it has one.


Pause: TypeAlias = Offer | Waiting | Turn | None
Slices: TypeAlias = Generator[Any, None, T]  # It yields a `Pause`, but with that type mypy refuses a bare `yield`.


def offering(offer: Offer, alone: Slices[T]) -> Slices[T]:
    """The result of the offered call: from a batch if the scheduler made one, and else from `alone`."""
    yield offer
    result: T = offer.result.pop() if offer.result else (yield from alone)
    return result


def wait_for(future: futures.Future[T]) -> Slices[T]:
    while not future.done():
        yield Waiting(future)
    return future.result()


def in_one_slice(work: Callable[[], T]) -> Slices[T]:
    """Work that never pauses, in the form that the scheduler runs."""
    yield from ()
    return work()


def finish(work: Slices[T]) -> T:
    """Run sliced work to its end, with nothing in between."""
    while True:
        try:
            pause = next(work)
        except StopIteration as stop:
            result: T = stop.value
            return result
        if isinstance(pause, Waiting):
            futures.wait([pause.future])
