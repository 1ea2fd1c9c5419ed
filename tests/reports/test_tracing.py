import json

import pytest
import torch
from support.authors import STAGED, command, legal_case, loaded

from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.driver import device_arch, device_gpu
from tunegen.ops import families
from tunegen.reports.trace.build import traced_kernel
from tunegen.reports.trace.log import Clock, read_log
from tunegen.reports.trace.recording import download_log
from tunegen.runtime.launcher import Launcher
from tunegen.tuning.measuring.workload import Workload

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", sorted(families()))
def test_a_traced_kernel_is_still_right_and_every_warp_reports(name):
    family, gpu = families()[name], device_gpu(0)
    if not (case := legal_case(family, gpu)):
        pytest.skip(f"{gpu.name} cannot run {name}")
    problem, config = case
    traced = traced_kernel(family, problem, gpu, config)
    cubin = cached_cubin(traced.kernel.source, device_arch(0))
    launcher = Launcher(cubin, traced.kernel.launch, list(problem.tensors), 0)
    Workload(problem, 0).check(launcher)
    torch.cuda.synchronize()
    warps = read_log(download_log(launcher, traced.log_shape), traced, Clock(1.0, 1))
    launcher.unload()
    assert len(warps) == traced.log_shape[0]
    assert {phase for warp in warps for phase in warp.phases} >= {"setup", "compute", "epilogue"}
    assert all(warp.times == sorted(warp.times) for warp in warps)


def test_a_full_buffer_is_reported_and_not_overrun(tmp_path, capsys):
    words = ["trace", "--from", STAGED, "--op", "staged", "--shape", "64x1024", "-o", tmp_path / "trace.json", "--json"]
    with loaded():
        assert command(*words, "--marks", 4) == 0
    printed = capsys.readouterr()
    summary = json.loads(printed.out)
    # The first pass has 10 blocks, whose warps go round 102 or 103 times; the second has 8 busy blocks and 8 idle.
    assert (summary["blocks"], summary["warps"], summary["marks_needed"]) == (26, 52, 206)
    assert summary["marks_dropped"] == 3 * 64 * 1024 // 32 - 4 * (20 + 16)
    assert "--marks 206" in printed.err
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert names >= {"first block 9", "second block 15", "load", "unrecorded"}
