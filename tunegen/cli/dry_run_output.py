"""What `tune --dry-run` shows: the plan, how long it would take, and a few compiled candidates."""

from collections.abc import Sequence

from tunegen.cli.output import knobs_text, print_json, print_line, print_note, print_table
from tunegen.cli.tuning_output import duration_text
from tunegen.errors import TunegenError
from tunegen.files import StrPath
from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.tuning import dry_run
from tunegen.tuning.estimate import Estimate, estimate
from tunegen.tuning.settings import TuneSettings


def rehearse(
    problems: Sequence[Problem], notes: list[str], settings: TuneSettings, gpu: Gpu, db: StrPath | None, as_json: bool
) -> None:
    """`notes` describe a model: a heading, a line for each layer, and one for each that is not served."""
    for note in notes:
        is_layer = not (note.endswith(":") or note.startswith("not served"))
        (print_line if is_layer and problems and not as_json else print_note)(note)
    for problem in () if notes or as_json else problems:
        print_line(str(problem))
    expected = estimate(problems, settings, db)
    compiling = f"{estimate_text(problems, settings, expected)}; compiling a few candidates for {gpu.arch}"
    print_note(compiling if problems else "There is nothing to tune.")
    samples = dry_run.compile_samples(problems, settings, gpu)
    if as_json:
        compiled = [
            {"problem": problem.fields, "template": name, "config": config, "cubin_bytes": size, "error": error}
            for problem, (name, config), _, size, error in samples
        ]
        plan = {"problems": [problem.fields for problem in problems], "notes": notes}
        print_json(plan | {"arch": gpu.arch, "estimated_seconds": round(expected.seconds), "compiled": compiled})
    elif samples:
        print()
        rows = [[problem, name, among, size, knobs_text(config)] for problem, (name, config), among, size, _ in samples]
        print_table([f"compiled for {gpu.arch}", "template", "candidates", "cubin bytes", "config"], rows)
    if failed := next((sample for sample in samples if sample.error), None):
        raise TunegenError(f"{failed.candidate.family} does not compile: {str(failed.error).splitlines()[0]}")


def estimate_text(problems: Sequence[Problem], settings: TuneSettings, expected: Estimate) -> str:
    count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
    if settings.record:
        return count
    finished = f", {expected.finished} of them finished" if expected.finished else ""
    return f"{count}{finished}, roughly {duration_text(expected.seconds)} to tune with {expected.cores} cores"
