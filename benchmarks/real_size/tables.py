"""The results, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.real_size.counting import Counts
from benchmarks.real_size.measuring import Result

_GIB = 1 << 30
_LINES_SHOWN = 12


def sizing(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[object]:
        if result.refusal:
            return [*_names(result), "refused", result.planned, *[""] * 5]
        sessions = [result.admitted, result.planned] if result.case.steps else ["jobs only", ""]
        sizes = result.weight_bytes, result.budget_bytes, result.peak_bytes, result.pinned_bytes
        return [*_names(result), *sessions, *(f"{each / _GIB:.1f}" for each in sizes), len(result.new_shapes)]

    sizes = [f"{name}, GiB" for name in ("weights", "budget", "peak", "pinned")]
    return _table(["family", "card", "sessions", "by plan", *sizes, "new shapes"], map(row, results))


def steps(results: Sequence[Result]) -> str:
    def rows() -> Iterator[list[object]]:
        for result in results:
            if result.alone:
                yield [*_names(result), 1, *_totals(result.alone)]
            if result.crowded and result.admitted > 1:
                yield [*_names(result), result.admitted, *_totals(result.crowded)]

    counts = ["launches", "gathered, GB", "other traffic, GB", "synchronisations"]
    return _table(["family", "card", "sessions", *counts], rows())


def copies(results: Sequence[Result]) -> str:
    rows = ([*_names(each), f"{each.most_copied_bytes / 2**20:.1f}"] for each in results if each.most_copied_bytes)
    return _table(["steps and moves of", "card", "the most that one slice copies, MiB"], rows)


def by_line(result: Result) -> str:
    """Where a steady step's counts come from."""
    lines = [f"{result.case.family} on {result.case.card:g} GB"]
    for name, counter in vars(result.crowded or result.alone).items() if result.alone else ():
        lines += [f"  {name}", *(f"{count:20,} {line}" for line, count in counter.most_common(_LINES_SHOWN))]
    return "\n".join([*lines, *(f"  new shape: {shape}" for shape in result.new_shapes)])


def _names(result: Result) -> list[str]:
    return [result.case.family, f"{result.case.card:g} GB"]


def _totals(counts: Counts) -> list[object]:
    gigabytes = (f"{each / 1e9:.1f}" for each in (counts.gathered_bytes, counts.other_bytes))
    return [f"{counts.launches.total():,}", *gigabytes, counts.drains]


def _table(header: list[str], rows: Iterable[list[object]]) -> str:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
