"""Run a training script unchanged, with the hook on every DDP module that it makes.

examples:
  torchrun --nproc-per-node 2 -m bucketline run train.py --epochs 3
  torchrun --nproc-per-node 2 -m bucketline run --overlap-forward -m package.train --epochs 3
"""

import argparse
import builtins
import inspect
import multiprocessing
import os
import runpy
import sys
import types
import typing
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import bucketline
from bucketline import _run

SUMMARY, _, _EXAMPLES = (__doc__ or "").partition("\n\n")
_USAGE = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]"


def main(words: list[str], parser_type: type[argparse.ArgumentParser]) -> None:
    """Whatever the script raises passes through, and so its exit status is ours."""
    options: dict[str, Any] = {}
    if not _is_command(words):
        # Parsing imports torch, which reads variables that the script may have yet to set.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            options, words = child.submit(_parse, words, parser_type).result()
    parser = parser_type(prog="bucketline run")
    if words[0] != "-m" and not Path(words[0]).is_file():
        parser.error(f"there is no script {words[0]}")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        parser.error("TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading Bucketline; unset it")
    _run.enable(options)
    _run_as_main(words)


def _is_command(words: list[str]) -> bool:
    name = words[1:2] if words[:1] == ["-m"] else words[:1]
    return bool(name) and not name[0].startswith("-")


def _parse(
    words: list[str], parser_type: type[argparse.ArgumentParser]
) -> tuple[dict[str, Any], list[str]]:
    """The hook's options, and the words that `python` would be given."""
    parser = parser_type(prog="bucketline run", usage=_USAGE, description=SUMMARY, epilog=_EXAMPLES)
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    _add_hook_options(parser)
    options = vars(parser.parse_args(words))
    rest = options.pop("command")
    command = ["-m"] * options.pop("m") + (rest[1:] if rest[:1] == ["--"] else rest)
    if not _is_command(command):
        parser.error("name a script, or -m and a module")
    try:
        settings = bucketline.HookState(**options)._settings
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not isinstance(settings.plan, str):
        options["plan"] = str(Path(options["plan"]).resolve())  # the script may change its folder
    is_kept = {"pending gradient": settings.staleness, "rounding errors": settings.error_feedback}
    if (kept := [name for name in is_kept if is_kept[name]]) and _run.is_first_process():
        _run.say(
            f"the script's checkpoints will not hold the hook's {' and '.join(kept)}, so a resumed "
            "run differs slightly from an unbroken one"
        )
    return options, command


def _add_hook_options(parser: argparse.ArgumentParser) -> None:
    """A flag for each option of `HookState` that is a switch, a number or a text."""
    group = parser.add_argument_group(
        "the hook's options", "docs/reference/python.md has them all."
    )
    for name, option in inspect.signature(bucketline.HookState).parameters.items():
        kinds = typing.get_args(option.annotation) or [option.annotation]
        how = {"action": argparse.BooleanOptionalAction} if bool in kinds else {"type": kinds[0]}
        if kinds[0] in (bool, int, float, str):
            default = "" if option.default is None else f"default: {option.default}"
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, default=argparse.SUPPRESS, help=default, **how)


def _run_as_main(words: list[str]) -> None:
    """As `python WORDS` would. runpy's public functions give `__main__` back before exit."""
    is_module, script = words[0] == "-m", Path(words[0]).absolute()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(Path.cwd() if is_module else script.resolve().parent)
    if is_module:
        sys.argv[:] = ["-m", *words[2:]]
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
    else:
        sys.argv[:] = words
        loader = SourceFileLoader("__main__", str(script))
        vars(main).update(__file__=loader.path, __cached__=None, __loader__=loader)
        exec(compile(script.read_bytes(), script, "exec"), vars(main))
