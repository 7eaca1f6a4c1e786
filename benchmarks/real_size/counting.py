"""What a stretch of work costs on the simulated card."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from testkit.simulated_gpu.costs import Cost
from testkit.simulated_gpu.device import installed
from worldsvc.diffusion.transformer import workspace

# Cached keys and values are joined there. The simulated card names a file as `folder/file.py`.
_GATHERING = "/".join(Path(workspace.__file__).parts[-2:])


@dataclass(frozen=True)
class Counts:
    """Each is by the line that causes it."""

    launches: Counter[str]
    moved_bytes: Counter[str]
    synchronisations: Counter[str]

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(mine - theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def gathered_bytes(self) -> int:
        return sum(nbytes for line, nbytes in self.moved_bytes.items() if line.startswith(_GATHERING))

    @property
    def other_bytes(self) -> int:
        return self.moved_bytes.total() - self.gathered_bytes

    @property
    def drains(self) -> int:
        """Waiting for an event leaves later work queued, so the device does not fall idle."""
        return sum(count for cause, count in self.synchronisations.items() if not cause.startswith("event"))


def bytes_copied_by_this_thread() -> int:
    """Between the card and the host, and to and from files."""
    words = Path("/proc/thread-self/io").read_text().split()
    in_files = sum(int(words[words.index(name) + 1]) for name in ("rchar:", "wchar:"))
    return installed().clock.thread.transferred_bytes + in_files


def count(work: Callable[[], None]) -> Counts:
    device = installed()
    launches: Counter[str] = Counter()
    moved_bytes: Counter[str] = Counter()

    def observe(line: str, cost: Cost) -> None:
        launches[line] += cost.launches
        moved_bytes[line] += cost.moved_bytes

    before = device.counters.copy()
    device.observers.append(observe)
    try:
        work()
    finally:
        device.observers.remove(observe)
    return Counts(launches, moved_bytes, (device.counters - before).synchronisations)
