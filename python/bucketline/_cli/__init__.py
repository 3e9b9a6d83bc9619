"""The `bucketline` command.

Each command is a module with `add_arguments(parser)` and `run(arguments) -> int`. Its docstring is
its help: a summary line, then examples. None imports torch before it runs. `run` differs, since the
user's script owns the process: it parses its own flags, and nothing here handles its errors.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import bucketline
from bucketline._cli import progress, run

_COMMANDS = ("bench", "simulate", "info")
_EXAMPLES = """examples:
  bucketline bench all_reduce --compare
  bucketline simulate profile.json --ranks 2,8,64 --network 25GbE
  bucketline info

Each command has a --help of its own.
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        # A script that abbreviated a flag would break when a similar one is added.
        super().__init__(allow_abbrev=False, formatter_class=formatter, **arguments)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bucketline", description="Fast collectives for PyTorch DDP.", epilog=_EXAMPLES
    )
    parser.add_argument("--version", action="version", version=bucketline.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("run", help=run.SUMMARY)
    for name in _COMMANDS:
        module = importlib.import_module(f"bucketline._cli.{name}")
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(name, help=summary, description=summary, epilog=examples)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        run.main(words[1:], _Parser)
        return 0
    arguments = make_parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        progress.clear()
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, bucketline.Error) as error:
        progress.clear()
        cause = str(error)
        if isinstance(error, OSError) and error.filename is not None:
            cause = f"{error.filename}: {error.strerror}"
        print(f"bucketline {arguments.command}: {cause}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    return status
