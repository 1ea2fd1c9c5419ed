from typing import Annotated, Any

from typer import Argument, Option

from tunegen.cli.options import Db, Json, Sampler
from tunegen.cli.output import print_json, print_table
from tunegen.tuning.search.choice import SAMPLERS, read_sampler


def command(
    file: Annotated[str, Argument(help="A CSV sweep, a Kernel Tuner cache or a T4 file, gzipped or not.")],
    budget: Annotated[int, Option(min=1, metavar="N", help="Trials in each search.")] = 150,
    seeds: Annotated[int, Option(min=1, metavar="S", help="Searches to average over.")] = 20,
    sampler: Sampler = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Run the tuner's search against a recording. Needs no GPU, and leaves the database alone.

    It compares all the samplers, or the one given with random search.

    \b
    tunegen replay sweep.csv --budget 150 --seeds 20
    """
    from tunegen.tuning.recordings import read_recording
    from tunegen.tuning.recordings.replay import replay

    chosen = str(read_sampler(sampler))
    names = SAMPLERS if sampler is None else dict.fromkeys([chosen, "random"])
    recording = read_recording(file)
    shares = {name: replay(recording, budget, seeds, name) for name in names}
    configs = len(recording.candidates)
    budget = min(budget, configs)
    if json:
        result: dict[str, Any] = {"configs": configs, "failed": recording.failed, "budget": budget, "seeds": seeds}
        result |= {"sampler": chosen, "share_of_best": shares[chosen].mean, "worst_share_of_best": shares[chosen].worst}
        for name, each in shares.items():
            result |= {f"{name}_share_of_best": each.mean, f"{name}_worst_share_of_best": each.worst}
        print_json(result)
    else:
        print(f"configs: {configs:,} ({recording.failed:,} failed)  trials: {budget:,}  seeds: {seeds:,}")
        rows = [(name, f"{each.mean:.3f}", f"{each.worst:.3f}") for name, each in shares.items()]
        print_table(["search", "share of best", "worst seed"], rows)
