"""The `swin-dense` command: argument parsing and exit statuses."""

import argparse
import atexit
import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ..compat.deferred_imports import defer_unused_imports
from ..config.options import format_option_name, parse_bool
from ..errors import InputError, format_error
from .commands import COMMANDS


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`. Return 2 for invalid input.

    Without `arguments`, run the command in `sys.argv` as the only work of this process.
    """
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="swin-dense")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary = command.options_type.__doc__
        subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    name = parser.parse_args(arguments[:1]).command
    _add_flags(subparsers.choices[name], COMMANDS[name].options_type)
    values = vars(subparsers.choices[name].parse_intermixed_args(arguments[1:]))
    values.pop("local_rank")
    # Huge pages for large CPU tensors: faulting in small ones takes a sixth of a training step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # A checkpoint's own config is allow-listed, and a user's may need any library or finalizer.
    is_customized = any(map(values.get, ("config", "cfg_options", "launcher")))
    if is_customized or not owns_process or name not in ("predict", "test", "configs"):
        return _run_command(arguments, values)
    with defer_unused_imports():
        _exit_without_teardown(_run_command(arguments, values))


def _run_command(arguments: Sequence[str], values: dict[str, Any]) -> int:
    # SIGTERM then unwinds the stack, so that temporary files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _reject_repeated_flags(arguments)
        COMMANDS[arguments[0]](**{key: value for key, value in values.items() if value is not None})
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python flushes stdout again when it shuts down.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except InputError as error:
        if os.environ.get("SWIN_DENSE_TRACEBACK"):
            raise
        print(f"error: {format_error(error)}.".replace("?.", "?"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _exit_without_teardown(status: int) -> NoReturn:
    """Run the exit handlers, but do not free PyTorch's modules, which takes most of a second."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _reject_repeated_flags(arguments: Sequence[str]) -> None:
    """argparse would keep only the last value. Flags that take lists may be repeated."""
    names = [argument.partition("=")[0].replace("--no-amp", "--amp") for argument in arguments]
    fields = dataclasses.fields(COMMANDS[arguments[0]].options_type)
    for field in fields:
        name, is_list = format_option_name(field.name), "action" in field.metadata["flag"].parser
        if names.count(name) > 1 and not is_list:
            raise InputError(f"{name} is given more than once. Keep one.")


def _add_flags(parser: argparse.ArgumentParser, options_type: Any) -> None:
    # An optional positional comes first, as in `test [CONFIG] CHECKPOINT`.
    for field in sorted(
        dataclasses.fields(options_type), key=lambda f: bool(f.kw_only) or f.default is not None
    ):
        summary, convert, _, keywords = field.metadata["flag"]
        if not field.kw_only:
            keywords = {"metavar": field.name.upper()} | keywords
        elif convert is parse_bool:
            action = argparse.BooleanOptionalAction if field.default is None else "store_true"
            keywords = {"action": action}
        else:
            keywords = keywords | {"required": field.default is dataclasses.MISSING}
        name = format_option_name(field.name) if field.kw_only else field.name
        parser.add_argument(name, help=summary, **keywords)
    # torch.distributed.launch passes this, and also sets LOCAL_RANK.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
