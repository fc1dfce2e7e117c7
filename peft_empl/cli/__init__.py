"""The command line. A subcommand imports the package only in its `run`, so that `--help` answers at once."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import NoReturn

from ..messages import printable
from ..writing import locked
from . import add, cache, check, compose, edit, evaluate, export, inspect, predict, search, train

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (search, check, train, evaluate, predict, compose, add, edit, export, inspect, cache)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    _print_any_name()
    parser = _Parser(prog="peft-empl", description="Few-shot prompt adapters for CLIP and SigLIP.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        # Abbreviations would stop working as flags are added.
        module.add_flags(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    args = parser.parse_args(argv)

    with warnings.catch_warnings():
        warnings.showwarning = partial(_show_warning, set())
        _quieten_libraries(args)
        try:
            with _turn_to_write(args):
                return COMMANDS[args.command].run(args) or 0
        except BrokenPipeError:  # as in `peft-empl predict ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (ValueError, OSError, FloatingPointError) as error:
            print(f"error: {_one_line(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        finally:
            # Left to the interpreter's exit, the group's threads can abort a process, and the launcher then kills all.
            if "RANK" in os.environ and (distributed := import_module("torch.distributed")).is_initialized():
                distributed.destroy_process_group()


def _print_any_name() -> None:
    """Windows gives redirected output a code page that lacks most letters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
            stream.reconfigure(encoding=None if is_chosen else "utf-8", errors="backslashreplace")


def _turn_to_write(args: argparse.Namespace) -> AbstractContextManager[None]:
    """A command may read the folder that it writes, so it holds the lock throughout. Only the first process writes."""
    writes = getattr(args, "output_dir", None) is not None and os.environ.get("RANK", "0") == "0"
    return locked(args.output_dir) if writes else nullcontext()


def _quieten_libraries(args: argparse.Namespace) -> None:
    import transformers

    if args.command not in ("predict", "search") or getattr(args, "dataset", None):  # the import is slow
        import_module("datasets").disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))


def _show_warning(shown: set[str], message: object, *_: object, **__: object) -> None:
    if (line := _one_line(message)) not in shown:
        shown.add(line)
        print(f"warning: {line}", file=sys.stderr)


def _one_line(message: object) -> str:
    return printable(" ".join(line.strip() for line in str(message).splitlines() if line.strip()))
