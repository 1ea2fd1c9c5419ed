"""What every command's arguments are held to."""

from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperCommand


class StrictCommand(TyperCommand):
    """Click keeps only the last value of a repeated option, and takes an empty one, as from an unset variable."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        first: dict[Any, str] = {}
        for option, value in self._given(args):
            if not value.strip():
                raise typer.BadParameter("it is empty", ctx, option)
            if not option.multiple and first.setdefault(option, value) != value:
                raise typer.BadParameter(f"it takes one, not both {first[option]!r:.60} and {value!r:.60}", ctx, option)
        return super().parse_args(ctx, args)

    def _given(self, args: list[str]) -> Iterator[tuple[Any, str]]:
        """Each option with its value. That of a flag is whether it is turned on."""
        options: dict[str, Any] = {name: each for each in self.params for name in (*each.opts, *each.secondary_opts)}
        words = iter(args)
        while (word := next(words, "--")) != "--":
            name, equals, attached = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
            if not name.startswith("-") or (option := options.get(name)) is None:
                continue
            if option.is_flag:
                yield option, "on" if name in option.opts else "off"
            elif (value := attached if equals else next(words, None)) is not None:
                yield option, value
