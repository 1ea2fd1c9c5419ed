"""Rows for the tests of storing and serving. Their times are invented, and their family is a toy."""

import subprocess
import sys
from dataclasses import replace

from tunegen.kernels.gpus import Gpu
from tunegen.ops import families, get_op
from tunegen.tuning.store import Store, Trial
from tunegen.winners.catalog import CATALOG
from tunegen.winners.tables import dump_table
from tunegen.winners.winner import Winner

H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132)
H200 = Gpu("NVIDIA H200", "sm_90a", 132)
A100 = Gpu("NVIDIA A100-SXM4-80GB", "sm_80", 108)
WHEN = "2026-01-31T12:00:00Z"
DEFAULT = {"TILE": 64, "STAGES": 1, "UNPACK": "shift"}

TOY_SPACE = """op = "w4a16"
[knobs]
TILE = { values = [64, 16, 32] }
STAGES = { values = [1, 2, 3, 4] }
UNPACK = { values = ["shift", "table"] }
"""
TOY_TEMPLATE = """{{ require(TILE >= M or TILE == 64, "a small tile must hold all rows") }}
{{ prefer(UNPACK == "shift" or M > 64, "a table pays for many rows") }}
{% set passes = [kernel("toy", ["x", "y"], [per_rows(TILE)], 32)] %}
// A comment.
constexpr int TILE = {{ TILE }}, STAGES = {{ STAGES }}, N = {{ N }};
constexpr bool BIAS = {{ BIAS }}, WIDE_SCALES = {{ SCALE_TYPE == "float32" }};
extern "C" __global__ void toy(const short* x, short* y) { y[0] = x[0]; }
"""


def problem(m=16, n=4096, k=4096, **fields):
    return get_op("w4a16").problem(m=m, n=n, k=k, **fields)


def winner(p=None, gpu=H100, stages=2, tile=64, **changes):
    """A fresh winner of the toy family."""
    p, config = p or problem(), DEFAULT | {"TILE": tile, "STAGES": stages}
    code_hash = families()["toy"].render(p, gpu, config).code_hash
    times, provenance = (6.0, 4.0, 9.0, 9.0, 3.0), (code_hash, "13.0", "13.0", WHEN)
    return replace(Winner("w4a16", p.bucketed().fields, gpu, "toy", config, *times, *provenance), **changes)


def trial(p=None, time_us=6.0, **changes):
    where, times = ("w4a16", (p or problem()).bucketed().fields, H100), [time_us] * 3
    return replace(Trial(*where, "toy", DEFAULT, "ok", "", *times, "0" * 16, "13.0", "13.0", WHEN, "run"), **changes)


def store(*rows, db=None):
    with Store(db) as opened:
        for row in rows:
            (opened.put_winner if isinstance(row, Winner) else opened.add_trial)(row)
    CATALOG.refresh()
    return opened.path


def table(path, *winners):
    path.write_text(dump_table(winners))
    CATALOG.refresh()
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)
