from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from tunegen.bench.suites import problems_of
from tunegen.cli import options
from tunegen.cli.output import print_json, print_note
from tunegen.errors import InvalidValue
from tunegen.files import Destination
from tunegen.names import canonical_name
from tunegen.ops.products import DEFAULT_OP
from tunegen.problems import Problem
from tunegen.tuning.budget import Budget
from tunegen.tuning.search.choice import read_sampler
from tunegen.tuning.settings import TIMEOUT_SECONDS, TuneSettings
from tunegen.winners.database import check_database
from tunegen.winners.workloads import read_workload

_INTERRUPTED = 130


def command(
    shapes: options.Shape = None,
    op: options.Op = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    model: Annotated[str | None, Option(metavar="DIR", help="Tune every layer of this model, at every M.")] = None,
    tp: Annotated[int | None, Option(metavar="N", help="With --model: the tensor-parallel size. Else 1.")] = None,
    workload: Annotated[str | None, Option(metavar="FILE", help="Tune what TUNEGEN_WORKLOAD noted there.")] = None,
    suite: Annotated[str | None, Option(metavar="NAME", help="Tune the problems of `bench --suite NAME`.")] = None,
    budget: Annotated[str | None, Option(metavar="N|TIME", help="For each problem: trials, or 90s, 5m, 1h.")] = None,
    refresh: Annotated[bool, Option("--refresh", help="Tune finished problems again.")] = False,
    templates: Annotated[
        list[str] | None, Option("--template", metavar="NAME", help="Search only this family.")
    ] = None,
    sampler: options.Sampler = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A candidate's limit on the GPU.")] = TIMEOUT_SECONDS,
    record: Annotated[str | None, Option(metavar="FILE", help="Time every promising config, for `replay`.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Use a Ray cluster's GPUs; `local` starts one.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and compile a little. Needs no GPU.")] = False,
    arch: Annotated[str | None, Option(metavar="SM", help="With --dry-run. Else this GPU's, or sm_90a.")] = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest correct kernel for each problem, and store it.

    Finished problems are skipped, and an interrupted command goes on from where it stopped.

    \b
    tunegen tune --shape 16x10240x2560 --group-size 32
    tunegen tune --shape m=1..4096,n=4096,k=4096
    tunegen tune --model ./Llama-3.1-8B-AWQ --tp 2 --activations fp8
    tunegen tune --workload served.jsonl
    """
    described = (model, shapes or None, op, format, group_size, zero_point, dtype, activations)
    mistakes = {
        "--suite names its problems, so it takes no --model, --shape, --op or --workload": (
            suite is not None and any(given is not None for given in (model, shapes or None, op, workload))
        ),
        "--workload names its problems, so it takes no --model, --shape, --op or option for a field": (
            workload is not None and any(given is not None for given in described)
        ),
        "--tp needs --model": tp is not None and model is None,
        "give --model or --shape, not both": model is not None and shapes,
        f"--model tunes the ops that its layers need, so it takes no --op {op}": (
            model and op and canonical_name(op) != DEFAULT_OP
        ),
        "--arch needs --dry-run: tuning measures the GPU that is there": arch is not None and not dry_run,
        "--record runs on this machine, so it takes no --ray": record and ray is not None,
    }
    if mistake := next((message for message, made in mistakes.items() if made), None):
        raise InvalidValue(mistake)
    options.load_folders(folders)
    problems = [] if workload is None else read_workload(workload)  # first, so that --record cannot replace it
    sweep = None if record is None else Destination(record, db).path
    limit = None if budget is None else Budget.read(budget)
    settings = TuneSettings(limit, refresh, tuple(templates or ()), sweep, timeout, read_sampler(sampler))
    flags: dict[str, Any] = {"format": format, "zero_point": zero_point, "dtype": dtype, "activations": activations}
    notes: list[str] = []
    if workload is not None:
        if not problems:
            raise InvalidValue(f"{workload} names no problem")
    elif suite is not None:
        sizes = options.group_sizes(group_size)
        problems = [problem for size in sizes for problem in problems_of(suite, group_size=size, **flags)]
    elif model is None:
        problems = options.problems_from(shapes, op, format, group_size, zero_point, dtype, activations)
    else:
        from tunegen.checkpoints.plan import plan_model

        sizes = options.group_sizes(group_size)
        plans = [plan_model(model, 1 if tp is None else tp, group_size=size, **flags) for size in sizes]
        problems = [problem for plan in plans for problem in plan.problems]
        notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
    check_database(db)
    if dry_run:
        from tunegen.cli.dry_run_output import rehearse
        from tunegen.tuning.dry_run import target

        rehearse(settings.plan(problems), notes, settings, target(arch), db, as_json)
        return
    for note in notes:
        print_note(note)
    if problems:
        _tune(settings.plan(problems), settings, ray, db, as_json)
    else:
        raise InvalidValue(f"{model} has no layer that tunegen can serve")


def _tune(problems: Sequence[Problem], settings: TuneSettings, ray: str | None, db: Path | None, as_json: bool) -> None:
    from tunegen.cli import tuning_output as output
    from tunegen.cli.dry_run_output import estimate_text
    from tunegen.tuning import api
    from tunegen.tuning.estimate import estimate

    if len(problems) > 1 and ray is None:
        print_note(estimate_text(problems, settings, estimate(problems, settings, db)))
    bar, status = output.Bar(len(problems)), 0
    if ray is None:
        results = api.tune_here(problems, settings, db, bar.move)
    else:
        from tunegen.tuning.cluster import tune_on_cluster

        results = tune_on_cluster(problems, settings, db, ray, bar.expect)
    try:
        with bar.progress, closing(results):
            for outcome in results:
                bar.finish(outcome)
    except KeyboardInterrupt:
        print_note("tunegen: interrupted; what was measured is stored, and the same command continues")
        status = _INTERRUPTED
    outcomes = bar.outcomes
    if as_json:
        print_json({"results": [output.summary(outcome) for outcome in outcomes]})
    else:
        output.print_winners(outcomes)
        output.print_side_by_side(outcomes, "group_size")
    raise Exit(status or int(any(outcome.error for outcome in outcomes)))
