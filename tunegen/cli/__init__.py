"""The command line. Each module in `commands` is one command: it parses, calls the library and prints."""

import atexit
import gc
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

import tunegen
from tunegen.cli import commands
from tunegen.cli.output import print_note
from tunegen.cli.parsing import StrictCommand
from tunegen.cli.streams import guarded_streams
from tunegen.errors import TunegenError

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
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
        command = importlib.import_module(f"{commands.__name__}.{module.name}").command
        app.command(module.name, cls=StrictCommand)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. A user's mistake gets a line or two, and no traceback."""
    if arguments is None:  # the process is ours, and searching torch and transformers for cycles takes seconds
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with guarded_streams():
            status = application()(arguments, "tunegen", standalone_mode=False, help_option_names=["-h", "--help"])
    except _UsageError as error:
        _fail(f"{error.format_message()}\nSee `{error.ctx.command_path if error.ctx else 'tunegen'} --help`.", 2)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        sys.exit(1)
    except (TunegenError, OSError) as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("out of memory", 1)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    print_note(f"tunegen: {message}")
    sys.exit(status)
