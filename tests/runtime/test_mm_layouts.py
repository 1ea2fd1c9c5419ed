"""`tunegen.mm` in every layout, on the CPU and on a GPU."""

import itertools

import pytest
import torch
from support.gpu import views
from support.mm import packed_int4

import tunegen

both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
shapes = pytest.mark.parametrize(("m", "n", "k"), [(256, 384, 512), (33, 71, 150), (1, 1, 2)])


def layouts(a, b):
    """All four pairs of row- and column-major, then operands that are neither, then misaligned ones."""
    yield from itertools.product(*((each.contiguous(), each.T.contiguous().T) for each in (a, b)))
    yield from list(zip(views(a), views(b), strict=True))[::2]


@both_devices
@shapes
@pytest.mark.parametrize(("format", "top"), [("int8", 128), ("int4", 8)])
def test_integer_products_are_exact_down_to_the_most_negative_value(format, top, m, n, k, device):
    torch.manual_seed(0)
    a, b = (torch.randint(-top, top, shape, dtype=torch.int8) for shape in [(m, k), (k, n)])
    a[0], b[:, 0] = -top, -top
    expected = a.int() @ b.int()
    if format == "int4":
        a, b = packed_int4(a), packed_int4(b.T).T
    for operands in layouts(a.to(device), b.to(device)):
        torch.testing.assert_close(tunegen.mm(*operands, format=format).cpu(), expected, rtol=0, atol=0)


@both_devices
@shapes
@pytest.mark.parametrize(
    ("dtype", "format", "result"), [(torch.float8_e4m3fn, None, torch.bfloat16), (torch.float16, "fp16acc", torch.half)]
)
def test_float_products_of_small_whole_numbers_are_exact(dtype, format, result, m, n, k, device):
    if device == "cuda" and format is None and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs sm_89")
    torch.manual_seed(0)
    a, b = (torch.randint(-2, 3, shape).float() for shape in [(m, k), (k, n)])
    for operands in layouts(a.to(dtype).to(device), b.to(dtype).to(device)):
        torch.testing.assert_close(tunegen.mm(*operands, format).cpu(), (a @ b).to(result), rtol=0, atol=0)
