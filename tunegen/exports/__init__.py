"""Winners as a table, or as code that runs without tunegen. Nothing here loads torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.exports.selection import Selection
from tunegen.files import Destination, StrPath
from tunegen.problems import OneOf
from tunegen.winners.tables import dump_table

_FORMAT = OneOf("json", "python", "cpp")
_SUFFIXES = {
    ".py": "python",
    **dict.fromkeys([".h", ".hh", ".hpp", ".hxx", ".cuh", ".cc", ".cpp", ".cxx", ".cu"], "cpp"),
}


def export(
    path: StrPath | None = None,
    *,
    format: str | None = None,
    op: str | None = None,
    problems: Iterable[Mapping[str, Any]] | None = None,
    variants: Iterable[Mapping[str, Any]] | None = None,
    gpu: str | None = None,
    db: StrPath | None = None,
) -> str:
    """The winners that `lookup` sees, as text, which is also written to `path` if there is one.

    `format` is "json", "python" or "cpp"; by default it follows the suffix of `path`, or else is "json".
    `op` and `gpu` narrow the export, and so do `problems`, each a dict of the op's fields.
    Code holds each winner's plain kernel, and one more for each of `variants`, such as `{"bias": True}`.
    """
    target = None if path is None else Destination(path)
    format = format or _SUFFIXES.get(target.path.suffix.lower() if target else "", "json")
    format = str(_FORMAT.read("an export's format", format))
    selection, variants = Selection.of(op, problems or (), gpu, db), list(variants or ())
    if format == "json":
        if variants:
            raise InvalidValue("a table's rows serve every variant; only python and cpp exports take variants")
        text = dump_table(selection.winners())
    else:
        from tunegen.exports import bundle, cpp, python

        write = cpp.header if format == "cpp" else python.module
        text = write(bundle.build(selection, variants))
    if target:
        target.write(text)
    return text
