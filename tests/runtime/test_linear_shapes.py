"""`linear` on the shapes and tensors that callers really pass."""

import pytest
import torch
from support.gpu import DEVICE, assert_matches, compiled_cases, crown, each_kernel, normal, problem_of, views, weight

import tunegen
from tunegen.kernels.driver import device_gpu
from tunegen.weights.formats import Layout

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("n", "k", "group"), [(2048, 10944, 64), (2880, 2880, 32), (48, 5120, 128), (2048, 10944, 128), (151936, 896, 128)]
)
def test_a_layer_that_does_not_fill_the_tiles(n, k, group, tmp_path):
    w = weight(n, k, group_size=group)
    for x in (normal(1, k), normal(17, k)):
        assert_matches(tunegen.linear(x, w), x, w)
    for problem in each_kernel(tmp_path, problem_of(17, w), problem_of(1, w)):
        x = normal(problem.m, k)
        assert_matches(tunegen.linear(x, w), x, w)


@pytest.mark.parametrize("with_bias", [False, True])
def test_a_batch_with_no_rows(with_bias):
    w, bias = weight(1408, 2048), normal(1408) if with_bias else None
    for x in (normal(0, 2048), normal(2, 0, 2048), normal(1, 2048)):
        assert_matches(tunegen.linear(x, w, bias), x, w, bias)


def test_leading_dimensions_are_kept():
    w = weight(80, 256)
    for x in (normal(256), normal(2, 3, 256), normal(3, 2, 256), normal(1, 1, 1, 256)):
        assert_matches(tunegen.linear(x, w), x, w)


@pytest.mark.parametrize("m", [1, 5, 130])
def test_views_of_x_and_of_the_bias(m):
    w, rows = weight(256, 512), normal(m, 512)
    for x in (*views(rows), rows[:1].expand(m, 512)):
        before = x.clone()
        for bias in (*views(normal(256)), normal(512)[::2], normal(1).expand(256)):
            assert_matches(tunegen.linear(x, w, bias), x, w, bias)
        assert torch.equal(x, before)


def test_an_untuned_m_gets_a_kernel_that_is_valid_for_it(tmp_path):
    w = weight(1552, 1280)
    crown(tmp_path, compiled_cases(problem_of(16, w))[0], compiled_cases(problem_of(32, w))[-1])
    for m in (1, 15, 17, 24, 33, 2001):
        assert (tunegen.lookup("w4a16", **problem_of(m, w).fields).match == "exact") == (8 < m <= 32)
        x = normal(m, 1280)
        assert_matches(tunegen.linear(x, w), x, w)


def test_a_row_is_not_taken_for_another_group_size_dtype_or_gpu(tmp_path):
    tuned = problem_of(16, weight(1552, 1280))
    crown(tmp_path, compiled_cases(tuned)[0])
    assert tunegen.lookup("w4a16", **tuned.fields).match == "exact"
    another_gpu = "sm_86" if device_gpu(0).arch != "sm_86" else "sm_80"
    assert tunegen.lookup("w4a16", **tuned.fields, gpu=another_gpu).match in ("nearest", "default")
    others = [({"group_size": 32}, torch.float16), ({}, torch.bfloat16), ({"zero_point": True}, torch.float16)]
    for options, dtype in others:
        w, x = weight(1552, 1280, **options), normal(16, 1280, dtype=dtype)
        assert tunegen.lookup("w4a16", **problem_of(16, w, dtype).fields).match in ("nearest", "default")
        assert_matches(tunegen.linear(x, w), x, w)


@pytest.mark.parametrize("m", [1, 16, 64, 256, 2048])
def test_only_the_output_is_allocated(m):
    if device_gpu(0).arch != "sm_90a":
        pytest.skip("other GPUs may need a temporary")
    w, x, bias = weight(4096, 4096), normal(m, 4096), normal(4096)
    tunegen.linear(x, w, bias)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    tunegen.linear(x, w, bias)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.fixture
def much_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("m", "n", "k"), [(75000, 28672, 128), (75000, 128, 28672)])
def test_offsets_into_x_and_y_past_32_bits(m, n, k, tmp_path, much_memory):
    w, x, rows = weight(n, k), torch.randn(m, k, device=DEVICE, dtype=torch.float16), [0, 74898, 74899, 74999]

    def check():
        torch.full((m, n), torch.nan, device=DEVICE, dtype=torch.float16)  # freed at once, and reused for y
        y = tunegen.linear(x, w)
        assert_matches(y[rows], x[rows], w)
        assert all(part.isfinite().all() for part in y.split(8192))

    check()
    for _ in each_kernel(tmp_path, problem_of(m, w)):
        try:
            check()
        except tunegen.TunegenError as error:
            assert f"m = {m} needs a grid" in str(error)


def test_offsets_into_the_weight_past_32_bits(tmp_path, much_memory):
    last = weight(256, 32768)
    tiled = (torch.cat([torch.zeros_like(tensor)] * 1024 + [tensor]) for tensor in last.tensors.values())
    w = tunegen.Weight(Layout(1025 * 256, 32768, "int4", 128, False, "float16"), *tiled)
    torch.cuda.synchronize()
    for problem in each_kernel(tmp_path, problem_of(16, w), problem_of(64, w)):
        x = normal(problem.m, 32768)
        assert_matches(tunegen.linear(x, w)[:, -256:], x, last)
