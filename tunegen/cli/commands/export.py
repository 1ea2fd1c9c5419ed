import sys
import warnings
from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import print_note
from tunegen.errors import InvalidValue
from tunegen.names import canonical_name

Output = Annotated[str | None, Option("--output", "-o", metavar="FILE", help="The file to write. Else stdout.")]
Format = Annotated[
    str | None,
    Option("--format", metavar="json|python|cpp|ladder", help="Else it follows the file's suffix, or is json."),
]
Template = Annotated[str | None, Option("--template", metavar="FAMILY", help="Only the best of this family.")]
Variant = Annotated[
    list[str] | None,
    Option("--variant", metavar="NAME=VALUE,...", help="Add this variant of each kernel to code, as in bias=true."),
]


def command(
    output: Output = None,
    format: Format = None,
    gpu: options.Gpus = None,
    op: options.OpFilter = None,
    template: Template = None,
    mine: options.Mine = False,
    shape: options.Shape = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    variant: Variant = None,
    folders: options.From = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Write the winners as a table, a Python module, a C++ header, or the ladder of your own CUDA file.

    \b
    tunegen export -o kernels.hpp --gpu H100 --shape m=1..256,n=4096,k=4096 --variant bias=true
    """
    from tunegen.exports import export, family_of, format_of

    if json and canonical_name(format or "json") != "json":
        raise InvalidValue(f"--json and --format {format} cannot go together")
    options.load_folders(folders)
    format = format_of(output, "json" if json else format)
    if (family := family_of(format, op, template)) and op is None:
        op = family.space.op
    fields = group_size, zero_point, dtype, activations
    narrowed = shape or any(value is not None for value in fields)
    problems = options.problems_from(shape, op, None, *fields) if narrowed else []
    with warnings.catch_warnings(record=True) as notes:
        text = export(
            output,
            format=format,
            op=op,
            template=template,
            problems=[dict(problem.values) for problem in problems],
            variants=[_variant(words) for words in variant or ()],
            gpu=gpu,
            mine=mine,
            db=db,
        )
    for note in notes:
        print_note(str(note.message))
    if output:
        print_note(f"Wrote {output}")
    else:
        sys.stdout.write(text)
    options.note_missing(db)


def _variant(words: str) -> dict[str, str]:
    """A name alone turns a flag on."""
    variant = {}
    for name, equals, value in (word.partition("=") for word in words.split(",")):
        if canonical_name(name) in variant:
            raise InvalidValue(f"--variant {words} gives {name} twice; give a --variant for each")
        variant[canonical_name(name)] = value if equals else "true"
    return variant
