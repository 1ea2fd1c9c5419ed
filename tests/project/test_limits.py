"""docs/limits.md states the limits that the code holds to."""

import pkgutil
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
CONSTANTS = {
    "kernels.text:MOST_BYTES": "A template",
    "kernels.headers:MOST_HEADER_BYTES": "A header",
    "kernels.space:MOST_CONFIGS": "A space",
    "kernels.sifting:MOST_CANDIDATES": "A family's candidates",
    "winners.tables:MOST_BYTES": "An exported table",
    "winners.database:MOST_WINNERS": "A database",
    "winners.workloads:MOST_BYTES": "A workload",
    "tuning.recordings:MOST_BYTES": "A recording",
    "tuning.recordings:MOST_PIPED_BYTES": "A recording",
    "tuning.recordings:MOST_CONFIGS": "A recording's configs",
    "tuning.recordings.sweeps:MOST_KNOBS": "A recording's configs",
    "tuning.recordings.sweeps:MOST_LINE_LENGTH": "A CSV's lines",
    "tuning.recordings.replay:MOST_SEEDS": "`replay --seeds`",
    "tuning.recordings.replay:MOST_TRIALS": "`replay`'s budget",
    "reports.trace.log:MOST_MARKS": "A trace",
    "weights.formats:MOST_ROWS": "A weight",
    "weights.formats:MOST_COLUMNS": "A weight",
}


@pytest.mark.parametrize("constant", CONSTANTS)
def test_the_page_has_the_codes_value(constant):
    value = pkgutil.resolve_name(f"tunegen.{constant}")
    row = next(line for line in PAGE.splitlines() if line.startswith(f"| {CONSTANTS[constant]}"))
    assert (f" {value >> 20} MiB" if constant.endswith("BYTES") else f" {value:,}") in row
