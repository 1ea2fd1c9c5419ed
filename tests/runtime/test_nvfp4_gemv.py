"""`nvfp4_gemv` on the leaderboard's shapes and layouts, with the codes and scales that its own inputs leave out."""

import pytest
import torch
from support.gpu import DEVICE, each_kernel, normal

import tunegen
from tunegen.ops import get_op

pytestmark = pytest.mark.gpu

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
SHAPES = "128x256x1 128x1536x1 128x3072x1 256x7168x1 2432x4608x2 384x7168x2 512x512x2 512x4096x2 512x1536x2"
BENCHMARKS = "7168x16384x1 4096x7168x8 7168x2048x4"


def operands(m, k, l):
    """a, b, sfa and sfb as bytes, in memory order. The scales run from zero through the subnormals to one."""
    codes = [torch.randint(256, (l, rows, k // 2), device=DEVICE, dtype=torch.uint8) for rows in (m, 128)]
    return codes + [torch.randint(0x39, (l, rows, k // 16), device=DEVICE, dtype=torch.uint8) for rows in (m, 128)]


def as_passed(*raw):
    dtypes = [torch.float4_e2m1fn_x2] * 2 + [torch.float8_e4m3fn] * 2
    return [tensor.view(dtype).permute(1, 2, 0) for tensor, dtype in zip(raw, dtypes, strict=True)]


def reference(a, b, sfa, sfb):
    def dense(codes, scales):
        values = torch.tensor(E2M1, device=DEVICE)[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        return (values * scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1)).double()

    return torch.stack([dense(a[i], sfa[i]) @ dense(b[i, 0], sfb[i, 0]) for i in range(len(a))], -1)[:, None]


def assert_matches(c, raw):
    assert c.dtype == torch.float16
    torch.testing.assert_close(c.double(), reference(*raw), rtol=1e-3, atol=1e-3)


def problem(m, k, l):
    return get_op("nvfp4_gemv").problem(m=m, k=k, l=l)


@pytest.mark.parametrize("shape", [*SHAPES.split(), *BENCHMARKS.split()])
def test_the_leaderboards_shapes_with_every_code(shape):
    m, k, l = map(int, shape.split("x"))
    raw, c = operands(m, k, l), normal(l, m, 1).permute(1, 2, 0)
    assert tunegen.nvfp4_gemv(*as_passed(*raw), out=c) is c
    assert_matches(c, raw)
    assert torch.equal(tunegen.nvfp4_gemv(*as_passed(*raw)), c)


def test_tensors_in_another_order_in_memory():
    raw, c = operands(40, 512, 3), normal(40, 1, 3)
    reordered = [tensor.permute(1, 2, 0).contiguous().permute(2, 0, 1) for tensor in raw]
    tunegen.nvfp4_gemv(*as_passed(*reordered), out=c)
    assert_matches(c, raw)


def test_a_sum_that_is_huge_before_its_scales(tmp_path):
    fours, two_to_the_minus_8, two = 0x66, 0x02, 0x40  # a is 1/64 everywhere, and b is 8
    raw = [
        t.fill_(byte) for t, byte in zip(operands(64, 4096, 1), [fours, fours, two_to_the_minus_8, two], strict=True)
    ]
    for _ in each_kernel(tmp_path, problem(64, 4096, 1)):
        assert (tunegen.nvfp4_gemv(*as_passed(*raw)) == 512).all()


def test_every_pair_of_scales_is_exact(tmp_path):
    """Row i has the i-th finite e4m3 in its only block that is not zero, and so has batch j's vector."""
    finite = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], device=DEVICE, dtype=torch.uint8)
    a, b, sfa, sfb = raw = operands(254, 256, 254)
    a[:, :, 8:] = 0
    sfa[:, :, 0], sfb[:, 0, 0] = finite, finite
    for _ in each_kernel(tmp_path, problem(254, 256, 254)):
        c = tunegen.nvfp4_gemv(*as_passed(a, b, sfa, sfb))
        torch.testing.assert_close(c, reference(*raw).half(), rtol=0, atol=0)


def test_a_replayed_graph_reads_what_the_kernel_before_it_wrote(tmp_path):
    raw, sources = operands(512, 4096, 2), operands(512, 4096, 2)
    for _ in each_kernel(tmp_path, problem(512, 4096, 2)):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for tensor, source in zip(raw[::-1], sources[::-1], strict=True):
                torch.add(source, 0, out=tensor)
            c = tunegen.nvfp4_gemv(*as_passed(*raw))
        for _ in range(3):
            for source, fresh in zip(sources, operands(512, 4096, 2), strict=True):
                source.copy_(fresh)
            graph.replay()
            assert_matches(c, sources)
