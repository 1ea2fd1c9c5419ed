import pytest
import torch
from support.gpu import DEVICE, normal
from support.mm import LAYOUTS, integer_operands, integers, laid_out

import tunegen

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(1024, 1024, 1024), (200, 136, 328)])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_integer_products_equal_torchs(format, m, n, k, layouts):
    a, b = (integers(*shape, int(format[3]), DEVICE) for shape in ((m, k), (k, n)))
    c = tunegen.mm(*integer_operands(a, b, format, layouts), format=format)
    assert torch.equal(c, torch._int_mm(a, laid_out(b, "column")))


def test_the_longest_int8_sum_fits():
    a = torch.full((3, 131071), -128, dtype=torch.int8, device=DEVICE)
    assert (tunegen.mm(a, a.T) == 131071 * 128 * 128).all()


@pytest.mark.parametrize("positive", [False, True], ids=["normal", "growing sums"])
def test_fp8_is_as_accurate_as_torchs(positive):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs sm_89")
    a, b = ((each.abs() if positive else each).to(torch.float8_e4m3fn) for each in normal(2, 1024, 4096))
    one, expected = torch.ones((), device=DEVICE), a.double() @ b.double().T
    ours, theirs = tunegen.mm(a, b.T), torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
    assert torch.dist(ours.double(), expected) <= 1.001 * torch.dist(theirs.double(), expected)
