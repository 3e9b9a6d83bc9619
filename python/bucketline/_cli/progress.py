"""A line that shows how far a command is. It is for terminals, and a pipe never gets it."""

import sys


def show(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)


def clear() -> None:
    show("")
