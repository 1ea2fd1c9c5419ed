import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tunegen.kernels import compiler
from tunegen.kernels.compiler import CompileError, cached_cubin

SOURCE = 'extern "C" __global__ void one(int* y) { *y = 1; }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles():
    with mock.patch.object(compiler, "compile_cubin", wraps=compiler.compile_cubin) as spy:
        yield spy


def test_a_kernel_is_compiled_once_and_kept_beside_its_source(cache, compiles):
    assert cached_cubin(SOURCE, "sm_80") == cached_cubin(SOURCE, "sm_80")
    assert compiles.call_count == 1
    assert [path.read_text() for path in cache.glob("*/kernel.cu")] == [SOURCE]


def test_other_code_another_gpu_or_another_compiler_is_not_served_the_old_binary(compiles, monkeypatch):
    keys = [(SOURCE, "sm_80"), (SOURCE.replace("1", "2"), "sm_80"), (SOURCE, "sm_90a")]
    assert len({cached_cubin(*key) for key in keys}) == 3
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "99.0")
    cached_cubin(SOURCE, "sm_80")
    assert compiles.call_count == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:200], lambda data: b"\0" + data[1:]])
def test_a_damaged_cubin_is_replaced(cache, compiles, damage):
    cubin = cached_cubin(SOURCE, "sm_80")
    (path,) = cache.glob("*/kernel.cubin")
    path.write_bytes(damage(path.read_bytes()))
    assert [cached_cubin(SOURCE, "sm_80") for _ in range(2)] == [cubin, cubin]
    assert compiles.call_count == 2


def test_threads_that_fill_one_entry_leave_it_whole(cache):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(cached_cubin, [SOURCE] * 4, ["sm_80"] * 4))) == 1
    assert sorted(path.name for path in cache.glob("*/*")) == ["kernel.cu", "kernel.cubin"]


def test_an_unwritable_cache_costs_one_warning(cache):
    cache.write_text("a file where the folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(cached_cubin(SOURCE, arch).startswith(b"\x7fELF") for arch in ("sm_80", "sm_86"))
    assert ["TUNEGEN_CACHE" in str(warning.message) for warning in caught] == [True]


def test_a_compile_error_carries_the_log_and_caches_nothing(cache):
    with pytest.raises(CompileError, match='"z" is undefined'):
        cached_cubin(SOURCE.replace("*y", "*z"), "sm_80")
    assert not cache.exists()
