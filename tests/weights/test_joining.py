import pytest
import torch

import tunegen
from tunegen.errors import InvalidValue
from tunegen.weights.formats import FORMATS, Layout
from tunegen.weights.joining import concat, split, take_rows
from tunegen.weights.samples import random_weight


def weight(n, format="int4", k=200, zero_point=False, scale_type=None, reordered=False):
    kind = FORMATS[format]
    layout = Layout(n, k, format, kind.group_sizes[0], zero_point, scale_type or kind.scale_types[0])
    return random_weight(layout, reordered, torch.Generator().manual_seed(n))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [(32, 16, 48), (16, 5), (7, 20, 16)], ids=str)
def test_joined_parts_keep_their_values_and_global_scales(format, rows):
    parts = [weight(n, format) for n in rows]
    joined = concat(parts)
    assert joined.dequantize().equal(torch.cat([part.dequantize() for part in parts]))
    for part, same in zip(parts, split(joined, rows), strict=True):
        torch.testing.assert_close(same.tensors, part.tensors, rtol=0, atol=0)


def test_parts_may_differ_in_zero_points_and_the_type_of_scales():
    parts = [weight(16, zero_point=True), weight(32, scale_type="float16")]
    assert concat(parts).dequantize().equal(torch.cat([part.dequantize() for part in parts]))


@pytest.mark.parametrize("rows", [(16, 32), (5, 43)])
def test_an_order_of_columns_survives_splitting_and_joining(rows):
    whole = weight(48, reordered=True)
    parts = split(whole, rows)
    assert parts[1].dequantize().equal(whole.dequantize()[rows[0] :])
    assert concat(parts).dequantize().equal(whole.dequantize())


@pytest.mark.parametrize("format", FORMATS)
def test_interleaved_rows_come_apart(format):
    whole = weight(40, format)
    assert take_rows(whole, slice(1, None, 2)).dequantize().equal(whole.dequantize()[1::2])


def test_whole_tiles_are_taken_without_a_copy():
    whole = weight(40, "nvfp4")
    part = take_rows(whole, slice(16, -8))
    assert part.dequantize().equal(whole.dequantize()[16:-8])
    assert part.tensors["codes"].data_ptr() == whole.tensors["codes"][1].data_ptr()


def test_what_cannot_be_joined_is_named():
    others = {
        "k 200 and 64": weight(16, k=64),
        "format int4 and int8": weight(16, "int8"),
        "group_size 128 and 32": tunegen.quantize(torch.ones(16, 200), group_size=32),
        "cpu and meta": weight(16).to("meta"),
        "orders": weight(16, reordered=True),
    }
    for named, other in others.items():
        with pytest.raises(InvalidValue, match=named):
            concat([weight(16), other])
    with pytest.raises(InvalidValue, match="orders"):
        concat([weight(16, reordered=True), weight(32, reordered=True)])
