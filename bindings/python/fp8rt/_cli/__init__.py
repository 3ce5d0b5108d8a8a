"""The `fp8rt` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from .. import Error, __version__
from . import cache, info, precompile, tune
from .bench import command as bench_command
from .options import Parser, UsageError
from .output import CommandError, warn

__all__ = ["main"]


def _parser() -> Parser:
    parser = Parser(prog="fp8rt", description="Measures, tunes and precompiles fp8rt's kernels.")
    parser.add_argument("--version", action="version", version=f"fp8rt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (info, bench_command, tune, precompile, cache):
        command.add_to(commands)
    return parser


def _fail(message: object, status: int) -> int:
    warn(message)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 1 for a failure, 2 for bad usage, 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_command(arguments)
        options.run(options)
        sys.stdout.flush()
    except UsageError as error:
        return _fail(error, 2)
    except (CommandError, Error) as error:
        return _fail(error, 1)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 1)
    except MemoryError as error:
        return _fail(f"out of memory: {error}", 1)
    except KeyboardInterrupt as interruption:
        return _fail(str(interruption) or "interrupted", 128 + signal.SIGINT)
    return 0
