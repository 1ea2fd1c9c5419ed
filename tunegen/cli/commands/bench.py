import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from tunegen.bench import suites
from tunegen.bench.comparison import DENSE, TUNED, Comparison, speedups, summary
from tunegen.cli import options
from tunegen.cli.output import print_json, print_line, print_note, print_table
from tunegen.errors import InvalidValue
from tunegen.names import canonical_name
from tunegen.ops import get_op
from tunegen.ops.products import op_for
from tunegen.ops.w4a8 import W4A8
from tunegen.ops.w8a16 import W8A16
from tunegen.problems import Problem
from tunegen.winners.database import check_database

_MOST_DECODE_TOKENS = 64

Suite = Annotated[str | None, Option("--suite", metavar="NAME", help=f"One of {', '.join(suites.SUITES)}.")]
Peers = Annotated[str | None, Option("--peers", metavar="A,B", help="Only these peers, or none. Else all installed.")]
AColumnMajor = Annotated[bool, Option("--a-column-major", help="For mm: a is column-major, not row-major.")]
BColumnMajor = Annotated[bool, Option("--b-column-major", help="For mm: b is column-major, not row-major.")]


def command(
    shapes: options.Shape = None,
    suite: Suite = None,
    op: options.Op = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    a_column_major: AColumnMajor = False,
    b_column_major: BColumnMajor = False,
    peers: Peers = None,
    skewed: Annotated[
        bool, Option("--skewed", help="For moe: half of all pairs go to a tenth of the experts.")
    ] = False,
    model: Annotated[str | None, Option(metavar="DIR", help="Time this model in vLLM, in tokens a second.")] = None,
    batch: Annotated[str | None, Option(metavar="A,B", help="With --model: the batch sizes. Else 1,16,64.")] = None,
    engine: Annotated[str | None, Option(metavar="JSON", help="With --model: more arguments of vllm.LLM.")] = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Time the served kernel, the default, the memory floor and other libraries.

    Without --shape or --suite it runs the op's first suite. It never tunes.

    \b
    tunegen bench --shape 16x4096x4096
    tunegen bench --suite decode --format nvfp4
    tunegen bench --suite w4a8 --activations int8
    tunegen bench --suite experts --skewed
    tunegen bench --op mm --b-column-major
    tunegen bench --model ./Llama-3.1-8B-AWQ
    """
    names = None if peers is None else [name for name in map(canonical_name, _words(peers)) if name != "none"]
    if model is not None:
        if shapes or suite or op or a_column_major or b_column_major or folders or skewed:
            raise InvalidValue("--model times a whole model, so it takes no --shape, --suite, --op, --from or --skewed")
        if activations is not None:
            config = json.dumps({"additional_config": {"tunegen": {"activations": activations}}})
            raise InvalidValue(f"with --model, activations are an argument of vLLM's: --engine '{config}'")
        from tunegen.cli.model_bench import bench_model

        flags = {"format": format, "group_size": group_size, "zero_point": zero_point, "dtype": dtype}
        bench_model(model, names, _words("1,16,64" if batch is None else batch), engine, db, as_json, **flags)
        return
    if batch is not None or engine is not None:
        raise InvalidValue("--batch and --engine need --model")
    options.load_folders(folders)
    op = op and get_op(op).name
    suite_op = suites.get_suite(suite).op if suite else None
    if suite_op and op not in (None, suite_op):
        raise InvalidValue(f"the suite {suite} is of the op {suite_op}, not {op}")
    fields = {"format": format, "zero_point": zero_point, "dtype": dtype, "activations": activations}
    named_op = suite_op or op
    op = named_op or op_for(fields)
    if skewed and op != "moe":
        raise InvalidValue(f"--skewed is for --suite experts and --op moe, not {op}")
    fields |= _layouts(op, a_column_major, b_column_major)
    problems: list[Problem] = []
    for size in options.group_sizes(group_size):
        if suite or not shapes:
            problems += suites.problems_of(suite or suites.first_suite_of(op), group_size=size, **fields)
        for shape in shapes or ():
            problems += options.problems_of_shape(named_op, shape, group_size=size, **fields)
    check_database(db)

    from tunegen.bench.running import bench, current_gpu

    comparisons: list[Comparison] = []
    for comparison in bench(list(dict.fromkeys(problems)), names, db, "skewed" if skewed else "even"):
        for name, reason in comparison.skipped.items():
            if not any(earlier.skipped.get(name) == reason for earlier in comparisons):
                print_note(f"{name} is left out: {reason}")
        if comparison.choice.time_us is None:
            print_note(f"{comparison.problem} has not been tuned, so `tuned` is the kernel that serves it meanwhile")
        comparisons.append(comparison)
        if as_json:
            print_note(f"timed {comparison.problem}")
        else:
            _print_comparison(comparison)
    eight_bits = speedups([each for each in comparisons if isinstance(each.problem.op, W4A8 | W8A16)])
    if as_json:
        results = [comparison.as_json() for comparison in comparisons]
        report = {"gpu": dataclasses.asdict(current_gpu()), "results": results, "summary": summary(comparisons)}
        report |= {"speedups": eight_bits} if eight_bits else {}
        print_json(report | ({"skewed": skewed, "by_tokens": _by_tokens(comparisons)} if op == "moe" else {}))
        return
    if op == "mm":
        _print_speedups(comparisons)
    if eight_bits:
        rows = [[f"{row['type']}, M = {row['m']}", *row["over"].values()] for row in eight_bits]
        print_table(["speed-up over", *eight_bits[0]["over"]], rows)
        print()
    for name, means in _by_tokens(comparisons).items() if op == "moe" else ():
        _print_summary(name.capitalize(), means)
    _print_summary(current_gpu().name, summary(comparisons))


def _by_tokens(comparisons: Sequence[Comparison]) -> dict[str, dict[str, float | None]]:
    """Few tokens are bound by memory, and many by arithmetic."""
    few = [each for each in comparisons if each.problem.m <= _MOST_DECODE_TOKENS]
    many = [each for each in comparisons if each.problem.m > _MOST_DECODE_TOKENS]
    return {name: summary(some) for name, some in (("decode", few), ("batch", many)) if some}


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _layouts(op: str, a_column_major: bool, b_column_major: bool) -> dict[str, Any]:
    if op == "mm":
        return {"a_layout": "column" if a_column_major else "row", "b_layout": "column" if b_column_major else "row"}
    if a_column_major or b_column_major:
        raise InvalidValue(f"--a-column-major and --b-column-major are for --op mm, not {op}")
    return {}


def _print_comparison(comparison: Comparison) -> None:
    ratio = "" if comparison.over_best_peer is None else f", {comparison.over_best_peer:.2f}x the best peer"
    print(f"{comparison.problem.text_with_variants}: {comparison.choice.template} ({comparison.choice.match}){ratio}")
    rows = []
    for name in comparison.times:
        *times, speed, share = comparison.figures(name).values()
        rows.append([name, *times, round(speed), round(100 * share)])
    print_table(["kernel", "chained µs", "spaced µs", "score µs", "GB/s", "% of floor"], rows)
    print(flush=True)


def _print_speedups(comparisons: Sequence[Comparison]) -> None:
    """Each format's speed-up over dense bfloat16, with a column for each size."""
    rows: dict[str, dict[str, float | None]] = {}
    for comparison in comparisons:
        p = comparison.problem
        for name in (TUNED, *(peer for peer in comparison.peers if peer != DENSE)):
            row = rows.setdefault(f"{name} {p.format}, a {p.a_layout}, b {p.b_layout}", {})
            row[f"{p.m}x{p.n}x{p.k}"] = comparison.speedup(name, over=DENSE)
    sizes = list(dict.fromkeys(size for row in rows.values() for size in row))
    print_table(["speed-up over bfloat16", *sizes], [[name, *map(row.get, sizes)] for name, row in rows.items()])
    print()


def _print_summary(gpu: str, means: dict[str, float | None]) -> None:
    figures = [f"{means['share_of_floor']:.0%} of the floor", f"{means['over_default']:.2f}x the default"]
    if means["over_best_peer"] is not None:
        figures.append(f"{means['over_best_peer']:.2f}x the best peer (least {means['least_over_best_peer']:.2f}x)")
    print_line(f"{gpu}, geometric means: {', '.join(figures)}")
