import os
import time
import warnings
from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import print_json, print_line, print_note
from tunegen.errors import InvalidValue
from tunegen.files import cache_path
from tunegen.runtime.warming import in_a_server, in_every_bucket, in_transformers
from tunegen.winners.catalog import CATALOG


def command(
    model: Annotated[str, Option(metavar="DIR", help="The model. Its config.json is enough.")],
    tp: Annotated[int, Option(metavar="N", help="The tensor-parallel size.")] = 1,
    gpu: options.Gpu = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Compile every kernel that serving a model can need, into TUNEGEN_CACHE.

    With --gpu it needs no GPU, so it can run while a container's image is built.

    \b
    tunegen warm --model ./Llama-3.1-8B-AWQ --gpu H100
    """
    target, started = CATALOG.at(db).resolve_gpu(gpu), time.perf_counter()
    if db is not None:  # choose as a server would that was given this database
        options.note_missing(db)
        os.environ["TUNEGEN_DB"] = str(db)
        CATALOG.refresh()

    from tunegen.checkpoints.folder import open_checkpoint
    from tunegen.checkpoints.plan import plan_model
    from tunegen.runtime.choosing import compile_kernels

    plan = plan_model(model, tp, format=format, group_size=group_size, zero_point=zero_point, dtype=dtype)
    for note in plan.notes:
        print_note(note)
    if not plan.layers:
        raise InvalidValue(f"{model} has no layer that tunegen can serve")
    hidden = open_checkpoint(model).text_config.size("hidden_size", "d_model", "n_embd")
    problems = in_every_bucket([*in_transformers(plan.layers), *in_a_server(plan.layers, hidden)])
    print_note(f"Compiling the kernels of {len(problems)} problems for {target.name}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "error", "cannot write to"
            )  # serving goes on without a cache, but here it is the result
            choices = compile_kernels(problems, target)
    except UserWarning:
        raise InvalidValue(f"cannot write to {cache_path()}; make room there, or set TUNEGEN_CACHE") from None
    untuned = sum(choice.match != "exact" for choice in choices.values())
    if as_json:
        print_json({"gpu": target.name, "cache": str(cache_path()), "problems": len(choices), "untuned": untuned})
    else:
        seconds = time.perf_counter() - started
        print_line(f"{cache_path()} has the kernels of {len(choices)} problems, {untuned} untuned ({seconds:.0f} s)")
