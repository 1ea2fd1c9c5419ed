import pytest
import torch

import tunegen


def int8(*shape):
    return torch.zeros(shape, dtype=torch.int8)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_an_empty_product_is_zeros(m, n, k):
    assert torch.equal(tunegen.mm(int8(m, k), int8(k, n)), torch.zeros(m, n, dtype=torch.int32))


def test_the_longest_int8_sum_fits():
    a = torch.full((1, 131071), -128, dtype=torch.int8)
    assert tunegen.mm(a, a.T).item() == 131071 * 128 * 128


@pytest.mark.parametrize(
    ("a", "b", "format", "named"),
    [
        (int8(1, 131072), int8(131072, 1), None, "k = 131072 could overflow"),
        (int8(1, 2**24), int8(2**24, 1), "int4", "k = 33554432 could overflow"),
        (int8(2, 3), int8(4, 2), None, r"\[2, 3\] and int8 \[4, 2\]"),
        (int8(3), int8(3, 2), None, r"int8 \[3\]"),
        (int8(2, 2).half(), int8(2, 2).half(), None, "fp16acc"),
        (int8(2, 2).float(), int8(2, 2).float(), None, "float32"),
        (int8(2, 2).byte(), int8(2, 2).byte(), None, "uint8"),
        (int8(2, 2), int8(2, 2).half(), None, "float16"),
        (int8(2, 2), int8(2, 2), "fp8", "float8_e4m3fn"),
        (int8(2, 2), int8(2, 2), "int2", "int2"),
    ],
)
def test_what_cannot_be_multiplied_is_refused_by_name(a, b, format, named):
    with pytest.raises(tunegen.TunegenError, match=named):
        tunegen.mm(a, b, format)


def test_fp8_is_refused_before_sm_89():
    with pytest.raises(tunegen.TunegenError, match="fp8 needs sm_89"):
        tunegen.lookup("mm", m=64, n=64, k=64, format="fp8", gpu="sm_80")
