"""`Linear` in the ways that model code uses an `nn.Linear`."""

import pytest
import torch
from torch import nn

import tunegen
from tunegen import TunegenError


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return tunegen.Linear(tunegen.quantize(torch.randn(16, 64)), torch.randn(16).bfloat16())


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_autocast_decides_the_type_of_the_result(layer, cast, given):
    x = torch.randn(4, 64, dtype=given)
    with torch.autocast("cpu", dtype=cast):
        y, expected = layer(x), nn.functional.linear(x, layer.weight.dequantize(), layer.bias)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.1)


def test_the_weight_is_a_weight_with_the_modules_type():
    layer = tunegen.Linear(tunegen.quantize(torch.randn(16, 64).half()))
    assert isinstance(layer, nn.Linear) and isinstance(layer.weight, tunegen.Weight)
    assert (layer.weight.dtype, layer.weight.ndim, layer.weight.size(1)) == (torch.float16, 2, 64)
    assert layer.bfloat16().cpu().weight.dtype == torch.bfloat16 and layer.float().weight.dtype == torch.float32


def test_reading_the_weights_type_does_not_break_a_compiled_graph(layer):
    def call(x):
        return layer(x.to(layer.weight.device, layer.weight.dtype))

    x = torch.randn(4, 64)
    assert torch.compile(call, backend="eager", fullgraph=True)(x).equal(layer(x.bfloat16()))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.T,
        lambda x, w: w @ x.T,
        lambda x, w: torch.einsum("mk,nk->mn", x, w),
        lambda x, w: nn.functional.linear(x.float(), w.float()),
        lambda x, w: torch.cat([x, w])[5] + w[1] + (2 * w + 1)[3] + (w / 2)[4],
    ],
)
def test_code_that_computes_with_the_weight_is_right_and_is_told_that_it_is_slow(layer, use):
    x = torch.randn(4, 64).bfloat16()
    with pytest.warns(UserWarning, match="dequantized at every use"):
        assert use(x, layer.weight).equal(use(x, layer.weight.dequantize().bfloat16()))


@pytest.mark.filterwarnings("error")
def test_the_functional_product_needs_no_dense_copy(layer):
    x = torch.randn(4, 64).bfloat16()
    assert nn.functional.linear(x, layer.weight, bias=layer.bias).equal(layer(x))


@pytest.mark.parametrize("write", [nn.init.normal_, lambda w: w.data.zero_(), lambda w: w.mul_(2)])
def test_a_write_is_refused_and_not_lost(layer, write):
    with pytest.raises(TunegenError, match="cannot be written"):
        write(layer.weight)


def test_a_layer_states_the_problem_that_it_poses(layer):
    (problem,) = layer.problems(torch.float16)
    assert str(problem) == "w4a16 1x16x64 int4 group_size=128 float16"
    assert (problem.bias, problem.reordered, problem.scale_type) == (True, False, "bfloat16")
