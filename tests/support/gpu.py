"""What the GPU tests share: seeded tensors, the meaning of "matches", and serving a chosen kernel."""

import dataclasses
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tunegen
from support.kernel_cases import draw_case, kinds_on
from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.driver import device_arch, device_gpu
from tunegen.ops import get_op
from tunegen.winners.tables import dump_table
from tunegen.winners.winner import Winner

DEVICE = "cuda"


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def weight(n, k, **options):
    return tunegen.quantize(normal(n, k), **options)


def assert_matches(y, x, w, bias=None):
    """Each element is within one rounding of itself and of the weights that went into it."""
    dense, rows = w.dequantize().double(), x.double()
    expected = rows @ dense.T + (0 if bias is None else bias.double())
    limits = torch.finfo(x.dtype)
    allowed = limits.eps * (expected.abs() + 2 * (rows.square() @ dense.square().T).sqrt() + limits.smallest_normal)
    assert (y.shape, y.dtype, y.device) == (expected.shape, x.dtype, x.device)
    wrong = ~((y.double() - expected).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {y.numel()} are wrong, first {wrong.nonzero()[0].tolist()}"


def views(tensor):
    """The same values in a wider buffer, transposed in memory, and contiguous but off the 16-byte grid."""
    wider = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 64)[..., : tensor.shape[-1]]
    transposed = tensor.new_zeros(tensor.shape[::-1]).permute(*reversed(range(tensor.dim())))
    shifted = tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)
    return [view.copy_(tensor) for view in (wider, transposed, shifted)]


def problem_of(m, w, dtype=torch.float16, bias=False):
    return get_op("w4a16").problem(m=m, dtype=dtype, bias=bias, **dataclasses.asdict(w.layout))


def compiled_cases(*problems):
    """A random legal config of each family and UNPACK value, on the first of the problems that it can run."""
    rng, cases = random.Random(0), []
    for kind in kinds_on(device_gpu(0)):
        if kind.family.space.op == problems[0].op.name:
            cases.append(next(filter(None, (draw_case(kind, rng, problem) for problem in problems)), None))
    cases = list(filter(None, cases))
    assert cases
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda case: cached_cubin(case.kernel.source, device_arch(0)), cases))
    return cases


def crown(folder, *cases):
    """Serve these kernels, from a table that has them as winners."""
    times, versions = (1.0, 1.0, 1.0, None, None), ("13.0", "13.0", "2026-01-31T12:00:00Z")
    winners = [
        Winner(p.op.name, p.bucketed().fields, kind.gpu, k.family, k.config, *times, k.code_hash, *versions)
        for kind, p, k in cases
    ]
    path = folder / "table.json"
    path.write_text(dump_table(winners))
    tunegen.use_table(path)
    return path


def each_kernel(folder, *problems):
    """Serve each of `compiled_cases` in turn, and yield its problem."""
    for case in compiled_cases(*problems):
        crown(folder, case)
        assert tunegen.lookup(case.problem.op.name, **case.problem.fields).config == case.kernel.config
        print(case)  # shown if the test fails
        yield case.problem


def run_python(code, **variables):
    """What a new process prints."""
    folders = [Path(tunegen.__file__).parents[1], Path(__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout
