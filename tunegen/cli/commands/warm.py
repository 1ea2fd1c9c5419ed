import os
import warnings
from typing import Annotated, Any

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import print_json, print_line, print_note
from tunegen.errors import InvalidValue
from tunegen.files import cache_path
from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.runtime.warming import in_a_server, in_every_bucket, in_transformers
from tunegen.winners.catalog import CATALOG

Gpus = Annotated[list[str] | None, Option("--gpu", metavar="NAME", help="May be repeated. Else the GPU that is here.")]


def command(
    model: Annotated[str, Option(metavar="DIR", help="The model. Its config.json is enough.")],
    tp: Annotated[int, Option(metavar="N", help="The tensor-parallel size.")] = 1,
    gpus: Gpus = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Compile every kernel that serving a model can need, into TUNEGEN_CACHE.

    With --gpu it needs no GPU, so it can run while a container's image is built.

    \b
    tunegen warm --model ./Llama-3.1-8B-AWQ --gpu H100 --gpu "L40S 142 SMs"
    """
    catalog = CATALOG.at(db)
    targets = dict.fromkeys(map(catalog.resolve_gpu, gpus) if gpus else [catalog.resolve_gpu(None)])
    if db is not None:  # choose as a server would that was given this database
        options.note_missing(db)
        os.environ["TUNEGEN_DB"] = str(db)
        CATALOG.refresh()

    from tunegen.checkpoints.folder import open_checkpoint
    from tunegen.checkpoints.plan import plan_model

    flags = {"format": format, "group_size": group_size, "zero_point": zero_point, "dtype": dtype}
    plan = plan_model(model, tp, activations, **flags)
    for note in plan.notes:
        print_note(note)
    if not plan.layers:
        raise InvalidValue(f"{model} has no layer that tunegen can serve")
    hidden = open_checkpoint(model).text_config.size("hidden_size", "d_model", "n_embd", default=1)
    problems = in_every_bucket([*in_transformers(plan.layers), *in_a_server(plan.layers | plan.declared, hidden)])
    results = [_compile(problems, target) for target in targets]
    if as_json:
        print_json({"cache": str(cache_path()), "results": results})
        return
    for result in results:
        counts = f"{result['problems']} problems, {result['untuned']} of them untuned"
        print_line(f"{cache_path()} has the kernels for {result['gpu']}: {counts}")


def _compile(problems: list[Problem], gpu: Gpu) -> dict[str, Any]:
    from tunegen.runtime.choosing import compile_kernels

    print_note(f"Compiling the kernels of {len(problems)} problems for {gpu.name}")
    try:
        with warnings.catch_warnings():  # serving goes on without a cache, but here the cache is the result
            warnings.filterwarnings("error", "cannot write to")
            choices = compile_kernels(problems, gpu).values()
    except UserWarning:
        raise InvalidValue(f"cannot write to {cache_path()}; make room there, or set TUNEGEN_CACHE") from None
    return {"gpu": gpu.name, "problems": len(choices), "untuned": sum(choice.match != "exact" for choice in choices)}
