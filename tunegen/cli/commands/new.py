import shlex
from typing import Annotated

from typer import Argument, Option

from tunegen.cli.output import print_line, print_note
from tunegen.names import canonical_name
from tunegen.ops import families
from tunegen.ops.new_folder import new_folder

Name = Annotated[str, Argument(metavar="NAME", help="The folder to write, whose name the op and its family take.")]
Like = Annotated[str | None, Option("--like", metavar="FAMILY", help="Copy this built-in family, and add no op.")]
Cuda = Annotated[str | None, Option("--cuda", metavar="FILE", help="Describe this .cu file, which stays where it is.")]
Kernel = Annotated[str | None, Option("--kernel", metavar="NAME", help="Which of that file's kernels.")]


def command(name: Name, like: Like = None, cuda: Cuda = None, kernel: Kernel = None) -> None:
    """Write an op and a family to start from: a template, or a description of your own CUDA file.

    \b
    tunegen new bias_relu
    tunegen new my_gemv --cuda gemv.cu
    """
    paths = new_folder(name, like, cuda, kernel)
    for path in paths:
        print_line(str(path))
    folder = paths[0].parent
    op = families()[canonical_name(like)].space.op if like else folder.resolve().name
    tune = f"tunegen tune --from {shlex.quote(str(folder))} --op {op} --shape"
    if cuda:
        print_note(f"Next: mend the lines marked EDIT, then {tune} ... --dry-run")
    else:
        print_note(f"Next: {tune} {'...' if like else '256x4096'}")
