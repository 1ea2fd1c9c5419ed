"""A build of a kernel whose marks write to a log, and the layout of that log."""

import dataclasses
import math
import re
from pathlib import Path
from string import Template
from typing import NamedTuple

from tunegen.errors import InvalidValue
from tunegen.kernels.family import Family, Kernel
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import ROWS, Pass, extent_at
from tunegen.kernels.space import Config
from tunegen.kernels.templating import ceil_div, round_up
from tunegen.problems import Problem

PHASES = ("setup", "load", "wait", "compute", "epilogue")
PHASE_BITS = 3
HEADER_WORDS = 8
LOG_SYMBOL = b"tunegen_trace_log"

_USUAL_MARKS = 2048
_USUAL_BYTES, _MOST_BYTES = 2**27, 2**30
_OPENING = "@tunegen_trace@"  # stands for mark("setup") until the launch is known
_RECORDER = "declared_by_mark_setup"  # so named for the compiler's error at a mark that comes before that one
_WORD_BYTES, _STAMP_WORDS = 4, 4  # a stamp is one vector store, so records are aligned to it


class TracedPass(NamedTuple):
    """The warps of one pass, and where their records begin."""

    entry: str
    blocks: int
    warps_in_block: int
    earlier_warps: int


class TracedKernel(NamedTuple):
    kernel: Kernel
    grids: list[TracedPass]
    capacity: int  # marks for each warp

    @property
    def log_shape(self) -> tuple[int, int]:
        warps = sum(grid.blocks * grid.warps_in_block for grid in self.grids)
        return warps, HEADER_WORDS + round_up(self.capacity, _STAMP_WORDS)


def traced_kernel(family: Family, problem: Problem, gpu: Gpu, config: Config, marks: int | None = None) -> TracedKernel:
    """Its log is sized for this very `m`, and it must not be launched with another."""
    kernel = family.render(problem, gpu, config, mark=_mark)
    *openings, rest = kernel.source.split(_OPENING)
    if not openings:
        raise InvalidValue(f'{family.template_path} has no marks: begin its kernel with {{{{ mark("setup") }}}}')
    grids, warps, code = [], 0, ""
    for before in openings:
        each = _opened_pass(before, kernel)
        blocks = math.prod(extent_at(size, problem.fields.get(ROWS, 1)) for size in each.grid)
        grid = TracedPass(each.entry, blocks, ceil_div(each.thread_count, 32), warps)
        code += f"{before}TunegenTrace {_RECORDER}({grid.earlier_warps}, {grid.warps_in_block});"
        grids.append(grid)
        warps += grid.blocks * grid.warps_in_block

    traced = TracedKernel(kernel, grids, _capacity(warps, marks))
    recorder = Template(Path(__file__).with_name("recorder.cuh").read_text(encoding="utf-8")).substitute(
        words=math.prod(traced.log_shape),
        record_words=traced.log_shape[1],
        capacity=traced.capacity,
        phase_bits=PHASE_BITS,
    )
    return traced._replace(kernel=dataclasses.replace(kernel, source=recorder + code + rest))


def _mark(phase: str) -> str:
    if phase not in PHASES:
        raise ValueError(f"a phase is one of {', '.join(PHASES)}, not {phase!r}")
    return _OPENING if phase == "setup" else f"{_RECORDER}.mark({PHASES.index(phase)});"


def _capacity(warps: int, marks: int | None) -> int:
    def room(nbytes: int) -> int:
        return (nbytes // _WORD_BYTES // warps - HEADER_WORDS) // _STAMP_WORDS * _STAMP_WORDS

    if room(_MOST_BYTES) < 1:
        raise InvalidValue(f"this launch has {warps:,} warps, too many for a trace's {_MOST_BYTES:,} bytes")
    if marks is None:
        return max(_STAMP_WORDS, min(_USUAL_MARKS, room(_USUAL_BYTES)))
    if not 1 <= marks <= room(_MOST_BYTES):
        raise InvalidValue(
            f"marks must be from 1 to {room(_MOST_BYTES)} for this launch's {warps:,} warps, not {marks}"
        )
    return marks


def _opened_pass(before: str, kernel: Kernel) -> Pass:
    """A kernel's first mark follows its name, which tells how large a part of the log it needs."""
    functions = [each.entry.partition("<")[0].rpartition("::")[2] for each in kernel.launch.passes]
    names = re.findall(rf"\b({'|'.join(map(re.escape, functions))})\s*\(", re.sub(r"//.*", "", before))
    passes = [each for each, function in zip(kernel.launch.passes, functions, strict=True) if function in names[-1:]]
    if len(passes) != 1:
        raise InvalidValue(f'{kernel.family}: mark("setup") must stand once in a kernel that exactly one pass runs')
    return passes[0]
