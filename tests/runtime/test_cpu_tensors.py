"""The public functions on CPU tensors, and the arguments that they refuse on any device."""

from unittest import mock

import pytest
import torch
from support.authors import OTHER_GPU
from support.fake_cuda import fake_cuda
from support.gpu import assert_matches, views

import tunegen
from tunegen.runtime.launcher import Launcher

W, X = tunegen.quantize(torch.randn(24, 200)), torch.randn(2, 3, 200).half()


def test_linear_on_views_and_empty_batches():
    for x in (*views(X), X[0, 0], X[:0], X[:, :0], X.bfloat16()):
        bias = torch.randn(24).to(x.dtype)
        assert_matches(tunegen.linear(x, W, bias), x, W, bias)


def test_linear_aligns_what_it_gives_a_kernel():
    x, bias = torch.ones(201).half()[1:], torch.ones(25).half()[1:]
    with fake_cuda(OTHER_GPU), mock.patch.object(Launcher, "launch") as launch:
        y = tunegen.linear(x, W, bias)
    m, (x_address, *weight, bias_address, y_address) = launch.call_args.args
    assert (m, x_address % 16, bias_address % 16, y_address) == (1, 0, 0, y.data_ptr())
    assert weight == [tensor.data_ptr() for tensor in W.tensors.values()]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((X.float(), W), "not float32"),
        ((X[..., :199], W), r"\[..., 200\].*199"),
        ((X.numpy(), W), "ndarray"),
        ((X, W.dequantize()), "must be a Weight"),
        ((X, W, torch.ones(24)), "bias.*float32"),
        ((X, W, torch.ones(1).half()), r"bias must be \[24\]"),
        ((X.to("meta"), W), "x is on meta but w is on cpu"),
    ],
)
def test_linear_names_a_bad_argument(arguments, named):
    with pytest.raises(tunegen.TunegenError, match=named):
        tunegen.linear(*arguments)


def gemv_operands():
    """Row 0 of b is 1, -6, 1, -6, ... at scale 2; a is 0.5, 3, 0.5, 3, ... at scale m + l."""
    a, b = torch.full((2, 3, 16), 0x51, dtype=torch.uint8), torch.zeros(2, 128, 16, dtype=torch.uint8)
    b[:, 0] = 0xF2
    sfa = (torch.arange(2)[:, None, None] + torch.arange(3)[:, None]).expand(2, 3, 2)
    codes = [tensor.view(torch.float4_e2m1fn_x2) for tensor in (a, b)]
    scales = [tensor.float().to(torch.float8_e4m3fn) for tensor in (sfa, torch.full((2, 128, 2), 2))]
    return [tensor.permute(1, 2, 0) for tensor in codes + scales]


def test_gemv_reads_the_leaderboards_layout():
    out = torch.randn(2, 3, 1).half().permute(1, 2, 0)
    assert tunegen.nvfp4_gemv(*gemv_operands(), out=out) is out
    assert out.tolist() == [[[-560 * (m + l) for l in range(2)]] for m in range(3)]
    assert torch.equal(tunegen.nvfp4_gemv(*gemv_operands()), out)


def test_gemv_names_a_bad_argument():
    a, b, sfa, sfb = gemv_operands()
    for arguments, named in [
        ((a, b, sfa.float(), sfb), "sfa must be .*e4m3"),
        ((a, b, sfa, sfb[:, :1]), r"sfb must be \[128, 2, 2\]"),
        ((a[:, :8], b, sfa, sfb), "multiple of 32"),
        ((a, b, sfa, sfb, torch.ones(3, 1, 2)), "float16"),
    ]:
        with pytest.raises(tunegen.TunegenError, match=named):
            tunegen.nvfp4_gemv(*arguments)


def test_run_takes_its_inputs_by_name():
    with pytest.raises(tunegen.TunegenError, match="dict of tensors by name, not list"):
        tunegen.run("mm", [torch.ones(1, 1, dtype=torch.int8)] * 2, m=1, n=1, k=1)


def test_run_names_a_field_that_is_no_number():
    with pytest.raises(tunegen.TunegenError, match=r"m must be .* not \[1\]"):
        tunegen.run("mm", {}, m=[1], n=1, k=1)
