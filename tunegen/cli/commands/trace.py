from typing import Annotated, Any

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import knobs_text, print_json, print_note, print_table
from tunegen.files import Destination

Output = Annotated[str, Option("--output", "-o", metavar="FILE", help="The Chrome trace to write.")]
Marks = Annotated[int | None, Option("--marks", metavar="N", help="Room for this many marks in each warp's record.")]


def command(
    shapes: options.Shape = None,
    op: options.Op = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    output: Output = "trace.json",
    marks: Marks = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Record the phases of each warp of a problem's kernel, for Perfetto.

    \b
    tunegen trace --op nvfp4_gemv --shape 7168x16384x1 -o trace.json
    """
    from tunegen.kernels.driver import current_device, device_gpu

    options.load_folders(folders)
    problem = options.only(options.problems_from(shapes, op, format, group_size, zero_point, dtype, activations))
    destination = Destination(output, db)
    device_gpu(current_device())  # with no GPU, say so before loading torch

    from tunegen.reports.trace.recording import trace
    from tunegen.reports.trace.views import chrome_trace

    warps, summary = trace(problem, marks, db)
    destination.write(chrome_trace(warps, summary))
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)
    if dropped := summary["marks_dropped"]:
        print_note(f"The buffer was full, and {dropped:,} marks were dropped; use --marks {summary['marks_needed']}.")
    print_note(f"Wrote {output}; open it in Perfetto.")


def _print_summary(summary: dict[str, Any]) -> None:
    print(
        "{problem} on {gpu}: {template} {knobs} ({match})\n"
        "{blocks} blocks on {sms} of {gpu_sms} SMs span {span_us:.2f} µs; untraced, a call takes {time_us:.2f} µs.\n"
        "Tracing adds {overhead_us:.2f} µs ({overhead:.0%}). "
        "Resolution: {cycle_ns:.2f} ns within an SM, {timer_step_ns} ns between SMs.\n".format(
            knobs=knobs_text(summary["config"]), **summary
        )
    )
    rows = [[row["kernel"], row["phase"], row["mean_us"], 100 * row["share"]] for row in summary["phases"]]
    print_table(["kernel", "phase", "µs a warp", "%"], rows)
