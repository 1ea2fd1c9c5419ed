"""`activations=`: what rounding x may and may not do, on the CPU and in each family that rounds."""

import math

import pytest
import torch
from support.gpu import crown
from support.kernel_cases import Case, Kind

import tunegen
from tunegen.kernels.driver import device_gpu
from tunegen.ops import families
from tunegen.ops.rounded_rows import round_rows
from tunegen.runtime.linear import linear_problem
from tunegen.weights.weight import pack

N, K = 64, 512
ROUNDING_FAMILIES = [pytest.param(name, marks=pytest.mark.gpu) for name in ("w4a8_wgmma", "w4a8_mma")]

pytestmark = pytest.mark.parametrize("activations", ["fp8", "int8"])


@pytest.fixture(params=["cpu", *ROUNDING_FAMILIES])
def device(request, activations, tmp_path):
    """Where a weight of N x K is multiplied by a rounded x, however few its rows."""
    if request.param == "cpu":
        return "cpu"
    gpu, family = device_gpu(0), families()[request.param]
    layout = weight().layout
    problems = [linear_problem(layout, 8, dtype, activations=activations) for dtype in ("bfloat16", "float16")]
    if not family.is_legal(problems[0], gpu, family.space.default):
        pytest.skip("this GPU lacks its instructions")
    crown(tmp_path, *(Case(Kind(gpu, family, {}), p, family.render(p, gpu, family.space.default)) for p in problems))
    return "cuda"


@pytest.fixture
def product(device, activations):
    def on_the_device(x, w, bias=None):
        bias = None if bias is None else bias.to(device)
        return tunegen.linear(x.to(device), w.to(device), bias, activations=activations).cpu()

    return on_the_device


def weight():
    return tunegen.quantize(torch.randn(N, K, generator=torch.Generator().manual_seed(0)).bfloat16())


def rows(dtype=torch.bfloat16):
    return torch.randn(8, K, generator=torch.Generator().manual_seed(1)).to(dtype)


def assert_matches(y, x, w, activations, bias=0):
    """Far closer to the product with the rounded x than that is to the exact one."""
    codes, scales = round_rows(x, activations)
    rounded, dense = codes.double() * scales, w.dequantize().double()
    expected, walk = rounded @ dense.T + bias, (rounded.square() @ dense.square().T).sqrt()
    allowed = torch.finfo(x.dtype).eps * expected.abs() + walk * (2**-7 if activations == "fp8" else 2**-15)
    assert ((y.double() - expected).abs() <= allowed).all()


def test_x_is_rounded_and_that_costs_what_its_type_should(product, activations):
    x, w = rows(torch.float16), weight()
    y, exact = product(x, w), x.double() @ w.dequantize().double().T
    assert_matches(y, x, w, activations)
    least, most = (0.02, 0.035) if activations == "fp8" else (0.005, 0.012)
    assert least < (y - exact).norm() / exact.norm() < most


def test_every_code_of_x_is_that_of_the_reference(product, activations):
    """Each output is one column of x, so no sum can hide a column that is misplaced or rounded the other way."""
    x = rows(torch.float16)
    codes, scales = round_rows(x, activations)
    for columns in torch.arange(K).split(N):
        picking = 8 + torch.eye(K, dtype=torch.uint8)[columns]
        y = product(x, pack("int4", 128, picking, torch.ones(N, K // 128).bfloat16()))
        # Tensor cores may cut an fp8 sum short, at 2^-13 of the largest x times the largest code.
        cut = float(scales.max()) / 2 if activations == "fp8" else 0
        torch.testing.assert_close(y.float(), (codes * scales)[:, columns], rtol=2**-10, atol=cut)


def test_rows_of_zeros_give_exactly_the_bias(product, activations):
    x, w, bias = rows()[:5], weight(), torch.randn(N).bfloat16()
    x[2], x[3, 128:256] = 0, 0
    y = product(x, w, bias)
    assert torch.equal(y[2], bias)
    assert_matches(y, x, w, activations, bias)
    assert torch.equal(product(torch.zeros_like(x), w, bias), bias.expand(5, N))


def test_tiny_and_huge_rows_stay_finite(product, activations):
    x, w = rows().float(), weight()
    ranges = torch.tensor([1e-37, 1e-30, 1, 1e30] * 2)[:, None]
    x = (x / x.abs().amax(1, keepdim=True) * ranges).bfloat16()
    y = product(x, w)
    assert not y[0].any()
    assert_matches(y, x, w, activations)
    exact = x[1:4].double() @ w.dequantize().double().T
    assert ((y[1:4] - exact).norm(dim=1) < 0.05 * exact.norm(dim=1)).all()
    smallest = torch.full((8, K), 6e-8, dtype=torch.float16)
    exact = smallest.double() @ w.dequantize().double().T
    torch.testing.assert_close(product(smallest, w).double(), exact, rtol=0.01, atol=6e-8)


def test_values_beyond_the_types_range_neither_clip_nor_wrap(product, activations):
    x = torch.zeros(8, K, dtype=torch.float16)
    x[:4, 0] = x[4, :4] = torch.tensor([448, 465, 1000, -60000])
    y = product(x, pack("int4", 128, 8 + torch.eye(N, K, dtype=torch.uint8), torch.ones(N, K // 128).bfloat16()))
    assert y[:4, 0].tolist() == [448, 465, 1000, -60000]
    assert y[4, 3] == -60000
    torch.testing.assert_close(y[4, :3], x[4, :3], rtol=0.1, atol=0)


@pytest.mark.parametrize("outlier", [60000, float("inf"), float("nan")])
def test_an_outlier_stays_in_its_own_row(product, activations, outlier):
    x, w = rows(), weight()
    before = product(x, w)
    x[0, 77] = outlier
    after = product(x, w)
    assert torch.equal(after[1:], before[1:])
    assert after[0].isfinite().eq(outlier == 60000).all()  # an infinity gives infinities or NaN, as in 16 bits
    assert after[0].isnan().all() or not math.isnan(outlier)


def test_negative_and_far_apart_scales_are_kept_as_they_are(product, activations):
    x, codes = rows(), (torch.arange(K) + torch.arange(N)[:, None]).remainder(16).byte()
    in_turn = pack("int4", 128, codes, torch.tensor([0.01, -0.01] * 2).expand(N, 4).bfloat16())
    assert_matches(product(x, in_turn), x, in_turn, activations)
    one = torch.zeros_like(x).index_fill(1, torch.tensor([128]), 1)
    assert product(one, in_turn)[0, 0] == torch.tensor(0.08).bfloat16()

    spread = pack("int4", 128, codes, torch.exp2(torch.tensor([-14.0, -10, -6, -2])).expand(N, 4).bfloat16())
    x[:, 128:] = 0
    assert_matches(product(x, spread), x, spread, activations)


def test_a_traced_call_rounds_alike_and_its_gradient_ignores_the_rounding(device, activations):
    x, layer = rows().to(device), tunegen.Linear(weight(), activations=activations).to(device)
    eager = layer(x)
    assert not torch.equal(eager, tunegen.linear(x, layer.weight))
    assert torch.equal(eager, torch.nn.functional.linear(x, layer.weight))
    y = torch.compile(layer, backend="eager", fullgraph=True)(x.requires_grad_())
    assert torch.equal(y, eager)
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.dequantize().sum(0).bfloat16())
