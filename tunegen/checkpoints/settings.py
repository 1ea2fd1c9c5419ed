"""A JSON object from a checkpoint, read whichever way its exporter spelled it."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.problems import Flag


class Settings:
    """Each reader takes a setting's alternative names. Null is the same as absent."""

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, Mapping):
            raise InvalidValue(f"{name} must be a JSON object, not {values!r:.60}")
        self.values = {key: value for key, value in values.items() if value is not None}

    def has(self, *names: str) -> bool:
        return any(name in self.values for name in names)

    def number(self, *names: str, default: int | None = None) -> int:
        value = self._agreed(names, _whole_number, default)
        if value is None:
            raise InvalidValue(f"the config has no {names[0]}")
        return value

    def size(self, *names: str, default: int | None = None, most: int = 2**22) -> int:
        value = self.number(*names, default=default)
        if not 1 <= value <= most:
            raise InvalidValue(f"{names[0]} must be from 1 to {most}, not {value}")
        return value

    def flag(self, name: str, default: bool | None = False) -> bool | None:
        return self._agreed((name,), Flag().read, default)

    def word(self, *names: str, default: str = "") -> str:
        return self._agreed(names, _word, default)

    def block(self, name: str) -> tuple[int, int]:
        """Rows and columns, as [128, 128] or "128x128"."""
        value = self.values.get(name)
        sizes = value.split("x") if isinstance(value, str) else value
        if isinstance(sizes, list | tuple) and len(sizes) == 2:
            rows, columns = (_whole_number(name, size) for size in sizes)
            if rows > 0 and columns > 0:
                return rows, columns
        raise InvalidValue(f"{name} must give a block's rows and columns, not {value!r:.60}")

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """If any of these is set to more than nothing."""
        for name in names:
            if self.values.get(name) and self.word(name) not in ("false", "none"):
                raise InvalidValue(f"the config has {name} {self.values[name]!r:.60}: {reason}")

    def texts(self, *names: str) -> list[str]:
        """The entries of all the lists, however they are nested."""
        return [text for name in names for text in _texts(name, self.values.get(name, []))]

    def section(self, name: str) -> "Settings":
        return Settings(name, self.values.get(name) or {})

    def _agreed(self, names: tuple[str, ...], read: Callable[[str, Any], Any], default: Any) -> Any:
        found = {name: read(name, self.values[name]) for name in names if name in self.values}
        if len(set(found.values())) > 1:
            claims = " but ".join(f"{name} is {value!r}" for name, value in found.items())
            raise InvalidValue(f"the config contradicts itself: {claims}")
        return next(iter(found.values()), default)


def _whole_number(name: str, value: Any) -> int:
    if match := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", str(value).strip()):
        return int(match[1])
    raise InvalidValue(f"{name} must be a whole number, not {value!r:.60}")


def _word(name: str, value: Any) -> str:
    """One spelling for "GEMM", "AWQLinearVersion.GEMM" and that enum's member, and for - and _."""
    return str(getattr(value, "value", value)).strip().lower().rpartition(".")[2].replace("-", "_")


def _texts(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [text for entry in value for text in _texts(name, entry)]
    if not isinstance(value, str):
        raise InvalidValue(f"{name} must list names, not {value!r:.60}")
    return [value]
