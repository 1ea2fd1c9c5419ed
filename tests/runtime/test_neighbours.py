"""The norm and the activation between linear layers, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from support.authors import OTHER_GPU, loaded
from support.fake_cuda import fake_cuda
from support.gpu import views

import tunegen
from tunegen.kernels.driver import device_gpu
from tunegen.ops import OPS, get_op
from tunegen.runtime.neighbours import add_rms_norm, rms_norm, silu_mul
from tunegen.runtime.serving import preload, served
from tunegen.tuning.measuring.workload import Workload

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def assert_rounds(result, exact):
    limits = torch.finfo(result.dtype)
    torch.testing.assert_close(result.float(), exact, rtol=limits.eps, atol=limits.smallest_normal)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)])
def test_they_match_torch_for_any_leading_shape(device, dtype, leading):
    x, residual = (normal(*leading, 48, device=device, dtype=dtype) for _ in range(2))
    gain = normal(48, device=device, dtype=dtype)
    assert_rounds(rms_norm(x, gain, 0.5), F.rms_norm(x.float(), [48], gain.float(), 0.5))
    y, total = add_rms_norm(x, residual, gain, 1e-5)
    assert torch.equal(total, x + residual)
    assert_rounds(y, F.rms_norm(total.float(), [48], gain.float(), 1e-5))
    assert_rounds(silu_mul(x), F.silu(x[..., :24].float()) * x[..., 24:].float())


@on_each_device
@pytest.mark.parametrize("shape", [(5, 48), (2, 3, 48), (2, 40000)])
def test_in_place_gives_the_same_bits_in_the_callers_memory(device, shape):
    x, residual, gain = normal(*shape, device=device), normal(*shape, device=device), normal(shape[-1], device=device)
    expected = add_rms_norm(x, residual, gain, 1e-5)
    for given in [(x.clone(), residual.clone()), *zip(views(x), views(residual), strict=True)]:
        add_rms_norm(*given, gain, 1e-5, in_place=True)
        assert all(map(torch.equal, given, expected))


def test_in_place_copies_nothing():
    x, residual, gain = normal(5, 48), normal(5, 48), normal(48)
    with fake_cuda(OTHER_GPU) as fake:
        fake.signatures["rms_norm"] = "QQQifQQ"
        add_rms_norm(x, residual, gain, 0.25, in_place=True)
    x, residual, gain = (each.data_ptr() for each in (x, residual, gain))
    assert [event["args"] for event in fake.events] == [[x, gain, x, 5, 0.25, residual, residual]]


@on_each_device
def test_they_compile_into_one_graph_for_every_m(device):
    def layers(x, residual, gain):
        y, total = add_rms_norm(rms_norm(x, gain, 1e-6), residual, gain, 1e-5)
        return silu_mul(y), total

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    gain = torch.nn.Parameter(normal(48, device=device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (3, 300):
            x, residual = normal(m, 48, device=device), normal(m, 48, device=device)
            for each in (x, residual):
                torch._dynamo.mark_dynamic(each, 0)
            assert all(map(torch.equal, compiled(x, residual, gain), layers(x, residual, gain)))


@pytest.mark.gpu
def test_the_defaults_are_right_at_every_kind_of_width_and_on_extreme_inputs():
    shapes = [(1, 4096), (37, 8), (300, 136), (300, 5120), (3, 16392), (3, 32776)]
    problems = [
        get_op(op).problem(m=m, n=n, dtype=dtype, **fields)
        for op, fields in (("rms_norm", {}), ("rms_norm", {"residual": True}), ("silu_mul", {}))
        for m, n in shapes
        for dtype in ("bfloat16", "float16")
    ]
    preload(problems, 0)
    for problem in problems:
        print(problem, "on", device_gpu(0).name)  # shown if the test fails
        Workload(problem, 0).check_all(served(problem, 0))


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_gives_the_bits_of_separate_ones():
    x, residual, gain = normal(16, 4096, device="cuda"), normal(16, 4096, device="cuda"), normal(4096, device="cuda")
    w = tunegen.quantize(normal(8192, 4096, device="cuda") / 64)

    def layers(after_each):
        y, total = x, residual
        for _ in range(20):
            y, total = after_each(add_rms_norm(y, total, gain, 1e-5))
            y = after_each(silu_mul(after_each(tunegen.linear(y, w))))
        return y, total

    expected = layers(lambda result: torch.cuda.synchronize() or result)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layers(lambda result: result)
    for _ in range(5):
        graph.replay()
        assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: rms_norm(x[:, :12], x[0, :12], 1e-6), "multiple of 8"),
        (lambda x: rms_norm(x, x[0].float(), 1e-6), r"gain must be bfloat16 \[32\]"),
        (lambda x: rms_norm(x.float(), x[0], 1e-6), "dtype must be one of"),
        (lambda x: add_rms_norm(x, None, x[0], 1e-6), "residual must be a tensor"),
        (lambda x: add_rms_norm(x, x[:1], x[0], 1e-6), r"residual must be bfloat16 \[2, 32\]"),
        (lambda x: silu_mul(x[:, :17]), r"x must be bfloat16 \[2, 16\]"),
    ],
)
def test_a_bad_argument_is_named(call, named):
    with pytest.raises(tunegen.TunegenError, match=named):
        call(normal(2, 32))


def test_a_users_op_of_the_same_name_is_never_run_in_their_stead():
    with loaded():
        OPS["silu_mul"] = get_op("mm")
        with pytest.raises(tunegen.TunegenError, match="a loaded folder replaces"):
            silu_mul(normal(2, 32))
