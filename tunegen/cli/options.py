"""The options that commands share, and the problems that they spell."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from tunegen.cli.output import print_note
from tunegen.errors import InvalidValue
from tunegen.files import database_path
from tunegen.ops import get_op
from tunegen.ops.products import DEFAULT_OP, op_for
from tunegen.problems import Problem
from tunegen.problems.shapes import named_in, parse_shape
from tunegen.tuning.search.choice import SAMPLERS
from tunegen.winners.catalog import load_folder


def _database_file(typed: str) -> Path:
    """A `Path` would drop the slash, and the database would take the folder's name."""
    if typed.endswith("/"):
        raise BadParameter(f"{typed} is a folder, not a file; a database's path looks like {typed}tunegen.db")
    return Path(typed)


_DB_HELP = "The database. Else TUNEGEN_DB, else a file in your data directory."
Db = Annotated[Path | None, Option("--db", metavar="FILE", parser=_database_file, help=_DB_HELP)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Gpu = Annotated[
    str | None, Option("--gpu", metavar="NAME", help="A GPU's name, a part of one, or an architecture such as sm_86.")
]
Gpus = Annotated[
    list[str] | None,
    Option("--gpu", metavar="NAME", help="Only this GPU, or all of an architecture such as sm_86. May be repeated."),
]
Mine = Annotated[bool, Option("--mine", help="Leave out the shipped winners.")]
From = Annotated[list[Path] | None, Option("--from", metavar="DIR", help="A folder with your own op or family.")]
Shape = Annotated[
    list[str] | None,
    Option("--shape", metavar="SHAPE", help="16x4096x4096, or any fields by name: m=1..4096,n=4096,k=4096."),
]
_OP_HELP = f"What is computed. Else {DEFAULT_OP}; w8a16 for an 8-bit format, and w4a8 with --activations."
Op = Annotated[str | None, Option("--op", metavar="NAME", help=_OP_HELP)]
OpFilter = Annotated[str | None, Option("--op", metavar="NAME", help="Only this op.")]
Format = Annotated[str | None, Option("--format", metavar="NAME", help="The quantized format, such as int4 or nvfp4.")]
GroupSize = Annotated[
    str | None, Option("--group-size", metavar="N", help="Weights that share a scale; -1 is a whole row.")
]
ZeroPoint = Annotated[bool | None, Option("--zero-point/--no-zero-point", help="Whether groups have zero points.")]
Dtype = Annotated[str | None, Option("--dtype", metavar="NAME", help="The activations' type: bf16 or fp16.")]
Activations = Annotated[
    str | None, Option("--activations", metavar="fp8|int8", help="The 8-bit type to which x may be rounded.")
]
Sampler = Annotated[
    str | None, Option("--sampler", metavar="|".join(SAMPLERS), help="The optuna sampler that proposes configs.")
]


def load_folders(folders: Iterable[Path] | None) -> None:
    for folder in folders or ():
        load_folder(folder)


def note_missing(db: Path | None) -> None:
    """A mistyped --db reads as an empty database, and the shipped winners would hide that."""
    if db is not None and not os.path.exists(database_path(db)):  # noqa: PTH110 (Path's raises in a closed folder)
        print_note(f"warning: there is no database {db}, so nothing here comes from it")


def problems_from(
    shapes: Iterable[str] | None,
    op: str | None = None,
    format: str | None = None,
    group_size: str | None = None,
    zero_point: bool | None = None,
    dtype: str | None = None,
    activations: str | None = None,
) -> list[Problem]:
    """Each shape with each of the group sizes, once. A field named in a shape overrides the option for it."""
    if not shapes:
        raise InvalidValue("give a problem with --shape, such as --shape 16x4096x4096")
    fields = {"format": format, "zero_point": zero_point, "dtype": dtype, "activations": activations}
    problems = (
        problem
        for shape in shapes
        for size in group_sizes(group_size)
        for problem in problems_of_shape(op, shape, group_size=size, **fields)
    )
    return list(dict.fromkeys(problems))


def problems_of_shape(op: str | None, shape: str, /, **fields: Any) -> list[Problem]:
    """With no op, the fields choose it, whether options or the shape give them."""
    return parse_shape(get_op(op or op_for(fields | named_in(shape))), shape, **fields)


def group_sizes(text: str | None) -> list[str] | list[None]:
    """`--group-size 32,64,128` as a list."""
    return [None] if text is None else text.replace(",", " ").split() or [text]


def only(problems: list[Problem]) -> Problem:
    """For a command that takes one problem."""
    if len(problems) > 1:
        raise InvalidValue(f"this command takes one problem, not {len(problems)}: {problems[0]}, {problems[1]}, ...")
    return problems[0]
