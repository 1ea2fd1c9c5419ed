"""The standard streams of a command, on which a plain `print` is safe."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tunegen.cli.output import print_note
from tunegen.files import checked_stdout


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Output that is not written whole fails the command. Notes that cannot be written are dropped."""
    if sys.stdout is None:  # writing must fail, but not a command that prints nothing
        sys.stdout = sys.__stdout__ = _stand_in(1, os.O_RDONLY)  # type: ignore[misc]
    if sys.stderr is None:
        sys.stderr = _stand_in(2, os.O_WRONLY)
    with contextlib.redirect_stdout(checked_stdout()), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        yield
        sys.stdout.flush()


def _stand_in(descriptor: int, mode: int) -> io.TextIOWrapper:
    """For a closed stream, whose number would otherwise go to the next file opened."""
    os.dup2(os.open(os.devnull, mode), descriptor)
    os.set_inheritable(descriptor, True)
    return open(descriptor, "w", errors="backslashreplace", closefd=False)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_note(f"warning: {message}")
