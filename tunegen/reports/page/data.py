"""What the report shows, as plain data."""

import json
import re
import sqlite3
from collections import defaultdict
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.files import StrPath, database_path
from tunegen.ops import families_of
from tunegen.problems import Problem
from tunegen.problems.op import ITEM_BYTES
from tunegen.reports.page.searches import Attempt, Failures, knob_effects
from tunegen.tuning.measuring import score_of
from tunegen.winners.catalog import CATALOG
from tunegen.winners.database import KEY_COLUMNS, reading
from tunegen.winners.filters import GpuNames
from tunegen.winners.freshness import problem_of, statuses_of
from tunegen.winners.gpu_names import label
from tunegen.winners.tables import Key, canonical, key_of
from tunegen.winners.upgrading import upgraded_config, upgraded_key
from tunegen.winners.winner import Winner, gain_over_default

# NVIDIA's stated dense rates for 16-bit operands. The first pattern that fits a GPU's name counts.
_PEAK_TFLOPS = {"MIG": None, "H100 PCIe": 756, "H[12]00 NVL": 835, "H[12]00": 989, "A100": 312, "L40S": 362, "L4": 121}
_KEY = ", ".join(KEY_COLUMNS)


def report_data(db: StrPath | None = None, gpu: GpuNames = None, op: str | None = None) -> dict[str, Any]:
    """The winners are those that lookup sees. Trials and benchmarks come from the database alone."""
    catalog = CATALOG.at(db)
    visible, wanted = catalog.visible_winners(gpu, op), catalog.key_filter(gpu, op)
    winners = {key_of(row): _winner(row, status) for row, status in zip(visible, statuses_of(visible), strict=True)}
    failures, trials = Failures(), 0
    path = database_path(db)
    try:
        with reading(path) as connection:
            searched = connection.execute(f"SELECT DISTINCT {_KEY} FROM trials").fetchall() if connection else []
            peers = _peers(connection) if connection else []
        spellings = defaultdict(list)
        for stored in filter(wanted, searched):
            spellings[upgraded_key(stored)[0]].append(stored)
        for key, stored_keys in spellings.items():
            attempts = _attempts(stored_keys, db)
            trials += len(attempts)
            failures.add(attempts)
            if key in winners:
                winners[key] |= _search(attempts, winners[key]["template"])
    except InvalidValue:  # a ValueError that already names its cause
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise InvalidValue(f"{path} is damaged, in a row of trials or benchmarks: {error}") from None
    shapes = {row["shape"] for row in winners.values()}
    return {
        "winners": list(winners.values()),
        "benchmarks": [peer for peer in peers if peer["shape"] in shapes],
        "trials": trials,
        "failures": failures.commonest(),
    }


def _winner(winner: Winner, status: str) -> dict[str, Any]:
    problem = problem_of(winner)
    return {
        "problem": str(problem or f"{winner.op} {canonical(winner.problem)}"),
        "gpu": label(winner.gpu),
        **_place(key_of(winner)),
        "template": winner.template,
        "config": dict(winner.config),
        "status": status,
        "time_us": winner.time_us,
        "default_us": winner.default_us,
        "gain": gain_over_default(winner),
        "floor_us": winner.floor_us,
        **(_rates(problem, winner) if problem else {}),
    }


def _rates(problem: Problem, winner: Winner) -> dict[str, Any]:
    """The share is of whichever limit is tighter: reading the weights, or the tensor cores."""
    peak, floor_us = _peak_tflops(problem, winner), winner.floor_us
    least_us = {"floor": floor_us or 0, "peak": problem.flops / peak / 1e6 if peak else 0}
    limit = "peak" if least_us["peak"] > least_us["floor"] else "floor"
    return {
        "gb_per_s": problem.nbytes / winner.time_us / 1e3,
        "tflops": problem.flops / winner.time_us / 1e6,
        "flops_per_byte": problem.flops / problem.nbytes,
        "floor_gb_per_s": floor_us and problem.cold_bytes / floor_us / 1e3,
        "peak_tflops": peak,
        **({"limit": limit, "share": least_us[limit] / winner.time_us} if least_us[limit] else {}),
    }


def _peak_tflops(problem: Problem, winner: Winner) -> int | None:
    """Operands that are all bytes have twice the 16-bit rate, also if the kernel makes them so."""
    rate = next((rate for name, rate in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", winner.gpu.name)), None)
    all_bytes = all(ITEM_BYTES[spec.dtype] == 1 for spec in problem.input_specs.values())
    rounds = problem.op.stand_in and winner.template not in families_of(problem.op.stand_in)
    return 2 * rate if rate and (all_bytes or rounds) else rate


def _place(key: Key) -> dict[str, Any]:
    """Rows of one shape differ in `m` alone."""
    op, problem, *gpu = key
    fields = json.loads(problem)
    m = fields.pop("m", None)
    return {"m": m, "shape": canonical([op, fields, *gpu])}


def _peers(connection: sqlite3.Connection) -> list[dict[str, Any]]:
    """The latest score of each name on each problem."""
    rows = connection.execute(f"SELECT name, chained_us, spaced_us, {_KEY} FROM benchmarks ORDER BY measured_at")
    latest = {}
    for name, chained_us, spaced_us, *stored in rows:
        key, _ = upgraded_key(tuple(stored))
        latest[key, name] = score_of(chained_us, spaced_us)
    return [_place(key) | {"name": name, "time_us": score} for (key, name), score in latest.items()]


def _attempts(stored_keys: list[Key], db: StrPath | None) -> list[Attempt]:
    """One problem at a time, so that a large report never keeps a tuner from writing for long."""
    (op, _, *gpu), problems = stored_keys[0], [key[1] for key in stored_keys]
    query = f"""SELECT {", ".join(Attempt._fields)} FROM trials
        WHERE (op, gpu, arch, sms) = (?, ?, ?, ?) AND problem IN ({", ".join("?" * len(problems))})
        ORDER BY measured_at, run, number"""
    with reading(database_path(db)) as connection:
        rows = connection.execute(query, [op, *gpu, *problems]).fetchall() if connection else []
    return [
        Attempt(template, upgraded_config(op, template, json.loads(config)), *outcome)
        for template, config, *outcome in rows
    ]


def _search(attempts: list[Attempt], template: str) -> dict[str, Any]:
    timed: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for number, attempt in enumerate(attempts, 1):
        if attempt.time_us:
            timed[attempt.template].append((number, round(attempt.time_us, 3)))
    return {
        "trials": len(attempts),
        "timed": timed,
        "knobs": knob_effects([attempt for attempt in attempts if attempt.template == template]),
    }
