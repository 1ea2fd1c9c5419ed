"""The command line. Each module in `commands` is one command: it parses, calls the library and prints."""

import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

import tunegen
from tunegen.cli import commands
from tunegen.errors import TunegenError

_UsageError: Any = typer.BadParameter.__base__  # Click's, which some versions of Typer bundle and none exports


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tunegen {tunegen.__version__}")
        raise typer.Exit


def _own_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Those that come before any command."""


def application() -> typer.Typer:
    app = typer.Typer(help=tunegen.__doc__, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_own_options)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. A user's mistake gets a line or two, and no traceback."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, where the locale has no µ
    try:
        status = application()(arguments, "tunegen", standalone_mode=False, help_option_names=["-h", "--help"])
        sys.stdout.flush()  # here, where a full disk gets its message
    except _UsageError as error:
        _fail(f"{error.format_message()}\nSee `{error.ctx.command_path if error.ctx else 'tunegen'} --help`.", 2)
    except TunegenError as error:
        _fail(str(error), 1)
    except OSError as error:
        _drop_unwritable_output()
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            sys.exit(1)
        _fail(str(error), 1)
    sys.exit(status or 0)


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int) -> NoReturn:
    print(f"tunegen: {message}", file=sys.stderr)
    sys.exit(status)
