"""Every family and UNPACK value keeps its sums in fp32, in a fixed order, and decodes every scale exactly."""

import pytest
import torch
from support.gpu import DEVICE, assert_matches, each_kernel, normal, problem_of, weight

import tunegen
from tunegen.weights.weight import pack

pytestmark = pytest.mark.gpu
both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
N, K = 256, 256


def random_bytes(high, *shape):
    return torch.randint(high, shape, device=DEVICE, dtype=torch.uint8)


def assert_exact(w, dtype, folder):
    """With x the identity, y is the weight itself, rounded once."""
    identity, expected = torch.eye(K, device=DEVICE, dtype=dtype), w.dequantize().T.to(dtype)
    assert expected.isfinite().all()
    for problem in each_kernel(folder, problem_of(16, w, dtype), problem_of(128, w, dtype)):
        y = torch.cat([tunegen.linear(x, w) for x in identity.split(problem.m)])
        torch.testing.assert_close(y, expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
def test_a_sum_that_is_huge_before_its_scale(format, tmp_path):
    w = tunegen.quantize(torch.full((64, 4096), 1 / 64, device=DEVICE, dtype=torch.float16), format)

    def check(m):
        y = tunegen.linear(torch.full((m, 4096), 8.0, device=DEVICE, dtype=torch.float16), w)
        torch.testing.assert_close(y, torch.full_like(y, 512), rtol=2e-3, atol=0)

    check(1)
    check(64)
    for problem in each_kernel(tmp_path, problem_of(64, w), problem_of(1, w)):
        check(problem.m)


@both_dtypes
@pytest.mark.parametrize("m", [1, 16])
def test_equal_inputs_give_equal_bits(m, dtype, tmp_path):
    w, x = weight(256, 14336), normal(m, 14336, dtype=dtype)

    def check():
        results = torch.stack([tunegen.linear(x, w) for _ in range(200)])
        assert_matches(results[0], x, w)
        assert (results.view(torch.int16) == results[0].view(torch.int16)).all()

    check()
    for _ in each_kernel(tmp_path, problem_of(m, w, dtype)):
        check()


@both_dtypes
def test_every_nvfp4_scale_and_a_global_scale_are_exact(dtype, tmp_path):
    scales = (torch.arange(N * K // 16, device=DEVICE) % 127).to(torch.uint8).view(N, -1)  # zero and subnormals too
    global_scales = torch.logspace(-6, 1, N, device=DEVICE)
    w = pack("nvfp4", 16, random_bytes(16, N, K), scales.view(torch.float8_e4m3fn), global_scale=global_scales)
    assert_exact(w, dtype, tmp_path)


@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.float16, 100, 136), (torch.bfloat16, 8, 246)])
def test_mxfp4_scales_beyond_the_range_of_fp16_and_all_zero_blocks_are_exact(dtype, low, high, tmp_path):
    codes = random_bytes(16, N, K)
    exponents = torch.linspace(low, high, N, device=DEVICE).to(torch.uint8)[:, None] + random_bytes(4, N, K // 32)
    codes[::3, 32:64], exponents[::3, 1] = 0, 0
    codes[7], exponents[7] = 0, 0
    assert_exact(pack("mxfp4", 32, codes, exponents.view(torch.float8_e8m0fnu)), dtype, tmp_path)


@pytest.mark.parametrize("zero_point", [False, True])
def test_subnormal_and_zero_int4_scales_are_exact(zero_point, tmp_path):
    scales = torch.arange(N * K // 32, device=DEVICE).to(torch.int16).view(torch.float16).view(N, -1)
    zeros = random_bytes(16, N, K // 32) if zero_point else None
    assert_exact(pack("int4", 32, random_bytes(16, N, K), scales, zeros), torch.float16, tmp_path)


@pytest.mark.parametrize("scale_type", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_int4_scales_of_either_sign_over_the_range_of_bfloat16_are_exact(scale_type, tmp_path):
    exponents = torch.linspace(-100, 122, N, device=DEVICE)[:, None] - random_bytes(16, N, K // 32)
    scales = (torch.exp2(exponents) * (1 - 2.0 * random_bytes(2, N, K // 32))).bfloat16()
    scales[::3, 1], scales[7] = 0, 0
    assert_exact(pack("int4", 32, random_bytes(16, N, K), scales.to(scale_type)), torch.bfloat16, tmp_path)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
def test_a_matrix_of_zeros_gives_the_bias(format):
    w, bias = tunegen.quantize(torch.zeros(N, K, device=DEVICE), format), normal(N)
    assert torch.equal(tunegen.linear(normal(3, K), w, bias), bias.expand(3, N))


@pytest.mark.parametrize("m", [3, 70])
def test_nan_in_one_row_stays_in_that_row(m, tmp_path):
    w, x = weight(48, 200), normal(m, 200)  # a row's padding to a whole tile would be the next row's start
    x[1] = torch.nan
    others = [row for row in range(m) if row != 1]
    for _ in each_kernel(tmp_path, problem_of(m, w)):
        y = tunegen.linear(x, w)
        assert y[1].isnan().all()
        assert_matches(y[others], x[others], w)
