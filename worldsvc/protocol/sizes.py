"""Byte counts as people type and read them."""

import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_bytes(text: str) -> int:
    """`64MiB`, `4 GiB`, `4G`, `4gb` or `1.5g`. Every unit is a power of 1024, as memory is sold."""
    match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", text, re.IGNORECASE)
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 40GiB")
    if not text.strip()[-1].isalpha() and 0 < float(match[1]) < 1024:  # Nobody means so few bytes.
        raise ValueError(f"{text!r} needs a unit, as in {match[1]}GiB")
    return int(float(match[1]) * (1 << 10 * " kmgt".index((match[2] or " ").lower())))


def format_bytes(count: int, largest: str = "TiB") -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, _UNITS.index(largest))
    return f"{count / 1024**power:.1f} {_UNITS[power]}" if power else f"{count} B"


def parse_size(text: str) -> tuple[int, int]:
    """A picture's width and height."""
    if not (match := re.fullmatch(r"\s*(\d+)\s*[x*\u00d7]\s*(\d+)\s*", text, re.IGNORECASE)):
        raise ValueError("expected WIDTHxHEIGHT, such as 832x480")
    return int(match[1]), int(match[2])
