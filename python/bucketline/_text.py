"""Sizes, counts and tables, as people read them."""

from collections.abc import Sequence


def size(nbytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> power:
            return f"{nbytes / (1 << power):,.1f} {unit}"
    return f"{nbytes} B"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines, with the first column aligned left and the others right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip()
        for row in rows
    ]
