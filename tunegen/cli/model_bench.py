"""`tunegen bench --model`: its options, and its table."""

import dataclasses
import importlib.util
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunegen.bench.models import EngineResult, bench_models, over_best_peer
from tunegen.bench.running import current_gpu
from tunegen.bench.setups import DEFAULT, PROMPT_TOKENS, setups_of
from tunegen.cli.output import print_json, print_line, print_note, print_table
from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import database_path
from tunegen.problems import Size
from tunegen.winners.database import check_database

MOST_BATCH = 1024


def bench_model(
    model: str,
    peers: Sequence[str] | None,
    sizes: Sequence[str],
    engine: str | None,
    db: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    batches = sorted({Size(most=MOST_BATCH).read("--batch", size) for size in sizes or [""]})
    check_database(db)
    with tempfile.TemporaryDirectory() as scratch:
        peers = (DEFAULT, "marlin") if peers is None else peers
        setups = setups_of(model, peers, batches, Path(scratch, "model"), _arguments(engine), **flags)
        setups = [dataclasses.replace(each, environment={"TUNEGEN_DB": str(database_path(db))}) for each in setups]
        if importlib.util.find_spec("vllm") is None:
            raise TunegenError("--model runs vLLM, which is not installed")
        gpu = current_gpu()
        print_note(f"Starting vLLM for {', '.join(setup.name for setup in setups)}, which takes a few minutes")
        *_, results = bench_models(setups, Path(scratch))
    ours, *others = results
    for failed in (result for result in others if result.error):
        print_note(f"{failed.name} is left out: {failed.error}")
    if as_json:
        ratios = [{"batch": batch, **over_best_peer(ours, others, batch)} for batch in batches]
        engines = [result.as_json() for result in results]
        print_json({"gpu": dataclasses.asdict(gpu), "engines": engines, "over_best_peer": ratios})
    else:
        print_results(gpu.name, results, batches)
    if ours.error:
        raise TunegenError(f"vLLM failed with tunegen's kernels: {ours.error}")


def _arguments(text: str | None) -> dict[str, Any]:
    try:
        arguments = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidValue(f'--engine takes a JSON object, such as {{"enforce_eager": true}}, not {text!r:.80}')
    return arguments


def print_results(gpu: str, results: Sequence[EngineResult], batches: Sequence[int]) -> None:
    timed, largest = [result for result in results if all(batch in result.rounds for batch in batches)], batches[-1]
    if not timed:
        return
    rows = []
    for result in timed:
        rates = [round(result.figures(batch)["tokens_per_s"]) for batch in batches]
        costs = [round(result.facts["startup_s"]), result.facts["weight_bytes"] / 2**30]
        rows.append(
            [result.name, *rates, result.figures(largest)["prefill_ms"], *costs, " ".join(result.facts["kernels"])]
        )
    print_line(f"Tokens a second in vLLM {timed[0].facts['vllm']} on {gpu}")
    prefill = f"prefill of {largest * PROMPT_TOKENS}, ms"
    print_table(
        ["engine", *(f"batch {batch}" for batch in batches), prefill, "start, s", "weights, GiB", "kernels"], rows
    )
    if timed[0] is results[0] and len(timed) > 1:
        ratios = {batch: over_best_peer(timed[0], timed[1:], batch) for batch in batches}
        decode = ", ".join(f"{ratio['decode']:.2f}x at batch {batch}" for batch, ratio in ratios.items())
        print_line(f"Over the best peer: {decode}, {ratios[largest]['prefill']:.2f}x in prefill")
