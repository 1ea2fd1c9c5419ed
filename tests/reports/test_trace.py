import itertools
import json
import re
import shutil

import numpy as np
import pytest
from support.authors import STAGED, command, legal_case, loaded

import tunegen
from tunegen import files
from tunegen.kernels import driver
from tunegen.kernels.compiler import compile_cubin
from tunegen.kernels.family import Family
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families, get_op
from tunegen.reports.trace.build import HEADER_WORDS, PHASE_BITS, PHASES, TracedKernel, TracedPass, traced_kernel
from tunegen.reports.trace.log import UNRECORDED, Clock, Warp, read_log
from tunegen.reports.trace.views import chrome_trace, time_by_phase

GPU = Gpu.of_architecture("sm_90a")
CLOCK = Clock(cycle_ns=0.5, timer_step_ns=32)


@pytest.fixture(scope="module")
def unmarked_templates(tmp_path_factory):
    folder = shutil.copytree(files.TEMPLATES, tmp_path_factory.mktemp("unmarked"), dirs_exist_ok=True)
    for path in folder.rglob("*.j2"):
        path.write_text(re.sub(r"\{\{ mark\(.*?\) \}\}", "", path.read_text()))
    return folder


@pytest.mark.parametrize("name", sorted(families()))
def test_marks_change_the_cubin_only_when_tracing(name, unmarked_templates):
    family = families()[name]
    problem, config = legal_case(family, GPU)
    marked = family.render(problem, GPU, config)
    unmarked = Family(name, unmarked_templates / family.template_path.name, family.space).render(problem, GPU, config)
    traced = traced_kernel(family, problem, GPU, config).kernel
    cubins = [compile_cubin(kernel.source, GPU.arch)[0] for kernel in (marked, unmarked, traced)]
    assert cubins[0] == cubins[1] != cubins[2]
    assert (marked.code_hash, marked.launch) == (unmarked.code_hash, traced.launch)


def staged(tmp_path, old="", new="", marks=None, m=20):
    template = shutil.copytree(STAGED, tmp_path / "staged", dirs_exist_ok=True) / "staged.cu.j2"
    template.write_text(template.read_text().replace(old, new))
    with loaded(template.parent):
        return traced_kernel(families()["staged"], get_op("staged").problem(m=m, n=32), GPU, {"THREADS": 64}, marks)


def test_each_pass_has_its_own_part_of_the_log(tmp_path):
    traced = staged(tmp_path, marks=5)
    assert traced.grids == [TracedPass("first", 7, 2, 0), TracedPass("second", 6, 2, 14)]
    assert traced.log_shape == (26, HEADER_WORDS + 8)
    assert re.findall(r"declared_by_mark_setup(\(.*?\))", traced.kernel.source) == ["(0, 2)", "(14, 2)"]
    assert compile_cubin(traced.kernel.source, GPU.arch)[1] == ""


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"old": '"compute"', "new": '"ponder"'}, r"staged\.cu\.j2:17: .*'ponder'"),
        ({"old": '"compute"', "new": '"setup"'}, "once"),
        ({"old": '{{ mark("setup") }}'}, "no marks"),
        ({"marks": 0}, "not 0"),
        ({"marks": 2**30}, "marks must be"),
        ({"m": 2**30}, "too many"),
    ],
)
def test_what_cannot_be_traced_is_refused(tmp_path, options, says):
    with pytest.raises(tunegen.TunegenError, match=says):
        staged(tmp_path, **options)


def logged(warps, capacity):
    """What the GPU would write: 32 bits of a coarse timer and of each SM's own counter, both about to wrap."""
    traced = TracedKernel(None, [TracedPass("kernel", len(warps) // 2, 2, 0)], capacity)
    log = np.zeros(traced.log_shape, np.uint32)
    for record, warp in zip(log, warps, strict=True):
        cycles = [(round(time / CLOCK.cycle_ns) - 900 + 2**29 * warp.sm) % 2**32 for time in warp.times]
        start, end = ((time // 32 * 32 - 320) % 2**32 for time in (warp.times[0], warp.times[-1]))
        record[:HEADER_WORDS] = [1, warp.sm, start, cycles[0], 1, warp.marks, end, cycles[-1]]
        marks = zip(cycles[1:-1], warp.phases[1:], strict=True)
        words = [(cycle << PHASE_BITS | PHASES.index(phase)) % 2**32 for cycle, phase in marks][:capacity]
        record[HEADER_WORDS : HEADER_WORDS + len(words)] = words
    return log, traced, CLOCK


def warps_of(*blocks):
    phases = ["setup", "load", "compute", "load", "epilogue"]
    return [
        Warp("kernel", block, number, sm, phases, [start + step for step in (0, 100, 400, 500, 900, 1000 + number)], 4)
        for block, (sm, start) in enumerate(blocks)
        for number in range(2)
    ]


def test_sms_are_aligned_more_finely_than_the_timer_ticks():
    warps = warps_of((0, 0), (5, 77), (5, 640), (0, 1013))  # each SM has one reading that falls on a tick
    assert read_log(*logged(warps, capacity=4)) == warps


def test_a_full_record_is_reported_and_its_rest_is_not_guessed():
    (warp, _) = read_log(*logged(warps_of((0, 0)), capacity=2))
    assert (warp.phases, warp.times, warp.marks) == (["setup", "load", UNRECORDED], [0, 100, 400, 1000], 4)


def test_repeated_marks_make_one_span():
    warps = [warp._replace(phases=["setup", "load", "load", "load", "wait"]) for warp in warps_of((0, 0))]
    warp, _ = read_log(*logged(warps, capacity=9))
    assert (warp.phases, warp.times) == (["setup", "load", "wait"], [0, 100, 900, 1000])


def test_the_summary_adds_up_each_phase():
    rows = time_by_phase(warps_of((0, 0), (1, 50))[::2])
    expected = [("setup", 0.1, 0.1), ("load", 0.7, 0.7), ("compute", 0.1, 0.1), ("epilogue", 0.1, 0.1)]
    assert [row[1:] for row in rows] == expected


def test_no_two_spans_of_a_track_overlap_and_names_stay_text():
    summary = {"gpu": 'H"100\\\n'}
    trace = json.loads(chrome_trace(warps_of((0, 0), (0, 500), (0, 1200), (3, 0)), summary))
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    names = {
        (event["pid"], event.get("tid")): event["args"]["name"] for event in trace["traceEvents"] if "args" in event
    }
    blocks = {
        span["name"]: (names[span["pid"], None], names[span["pid"], span["tid"]]) for span in spans if "cat" in span
    }
    assert (trace["otherData"], len(spans)) == (summary, 4 * (1 + 2 * 5))
    assert [blocks[f"kernel block {block}"] for block in range(4)] == [
        ("SM 000", "slot 00 block"),
        ("SM 000", "slot 01 block"),
        ("SM 000", "slot 00 block"),
        ("SM 003", "slot 00 block"),
    ]
    for a, b in itertools.pairwise(sorted(spans, key=lambda span: (span["tid"], span["ts"]))):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-9


def test_without_a_gpu_the_command_says_so_and_writes_nothing(tmp_path, capsys, monkeypatch):
    def no_gpu(index):
        raise driver.NoGpu("no CUDA GPU was found")

    monkeypatch.setattr(driver, "device_gpu", no_gpu)
    assert command("trace", "--shape", "1x64x64", "-o", tmp_path / "trace.json") == 1
    assert "no CUDA GPU" in capsys.readouterr().err
    assert not (tmp_path / "trace.json").exists()
