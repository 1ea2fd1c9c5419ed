"""Winners as a table, or as code that runs without tunegen. Nothing here loads torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.exports.selection import Selection
from tunegen.files import Destination, StrPath, user_path
from tunegen.kernels.cuda_files.family import CudaFamily
from tunegen.kernels.family import Family
from tunegen.names import canonical_name
from tunegen.ops import families, get_family, get_op
from tunegen.problems import OneOf
from tunegen.winners.tables import dump_table

_FORMAT = OneOf("json", "python", "cpp", "ladder")
_SUFFIXES = {
    ".py": "python",
    ".inc": "ladder",
    **dict.fromkeys([".h", ".hh", ".hpp", ".hxx", ".cuh", ".cc", ".cpp", ".cxx", ".cu"], "cpp"),
}


def export(
    path: StrPath | None = None,
    *,
    format: str | None = None,
    op: str | None = None,
    template: str | None = None,
    problems: Iterable[Mapping[str, Any]] | None = None,
    variants: Iterable[Mapping[str, Any]] | None = None,
    gpu: str | Iterable[str] | None = None,
    mine: bool = False,
    db: StrPath | None = None,
) -> str:
    """The winners that `lookup` sees, as text, which is also written to `path` if there is one.

    `format` is "json", "python", "cpp" or "ladder"; by default it follows the suffix of `path`, or else is "json".
    `op`, `gpu` and `problems`, each a dict of the op's fields, narrow the export. `mine` leaves out shipped winners,
    and `template` holds it to the best of one family.
    Code holds each winner's plain kernel, and one more for each of `variants`, such as `{"bias": True}`.
    """
    format = format_of(path, format)
    family = family_of(format, op, template)
    selection, variants = Selection.of(op, problems or (), gpu, db, family, mine), list(variants or ())
    target = None if path is None else Destination(path, db, format == "json" and selection.is_everything)
    text = _text(format, selection, variants)
    if target:
        target.write(text)
    return text


def format_of(path: StrPath | None, given: str | None) -> str:
    suffix = "" if path is None else user_path(path).suffix.lower()
    return str(_FORMAT.read("an export's format", given or _SUFFIXES.get(suffix, "json")))


def family_of(format: str, op: str | None, template: str | None) -> Family | None:
    """The family that an export is held to. A ladder needs none named if there is only one that it can be for."""
    if template is not None:
        if op is not None:
            return get_family(get_op(op), template)
        if family := families().get(canonical_name(template)):
            return family
        raise InvalidValue(f"there is no family {template!r}; the families are {', '.join(families())}")
    if format != "ladder":
        return None
    able = [each for each in families().values() if isinstance(each, CudaFamily)]
    able = [each for each in able if op is None or each.space.op == get_op(op).name]
    if len(able) > 1:
        raise InvalidValue(f"a ladder is for one family: choose {' or '.join(f.name for f in able)} with --template")
    return next(iter(able), None)


def _text(format: str, selection: Selection, variants: list[Mapping[str, Any]]) -> str:
    if format in ("python", "cpp"):
        from tunegen.exports import bundle, cpp, python

        write = cpp.header if format == "cpp" else python.module
        return write(bundle.build(selection, variants))
    if format == "json":
        if variants:
            raise InvalidValue("a table's rows serve every variant; only python and cpp exports take variants")
        return dump_table(selection.winners())
    from tunegen.exports.ladder import ladder

    if variants:
        raise InvalidValue("a ladder takes a variant as part of a problem, as in --shape m=1,n=8,bias=true")
    if not isinstance(selection.family, CudaFamily):
        raise InvalidValue("a ladder is for a family that is a .cu file; load its folder with --from")
    return ladder(selection, selection.family)
