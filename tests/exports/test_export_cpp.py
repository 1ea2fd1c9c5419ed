"""The exported header, built with g++ against a stand-in for the driver."""

import ctypes
import json

import pytest
import torch
from cuda.bindings.driver import CUresult
from hypothesis import given
from hypothesis import strategies as st
from support.authors import (
    EXAMPLES,
    ODD_GPU,
    OTHER_GPU,
    STAGED,
    STAGED_THREADS,
    SUPPORT,
    WIDE,
    gxx,
    loaded,
    serve_staged_winners,
)

import tunegen
from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import extent_at
from tunegen.ops import families, get_op
from tunegen.ops.w4a8 import ACTIVATIONS
from tunegen.weights.floats import SCALE_DTYPES
from tunegen.weights.formats import FORMATS
from tunegen.weights.weight import pack

STREAM, ADDRESSES = 77, {"x": 1024, "shift": 2048, "y": 4096}

STAGED_CALLER = """
#include "staged.hpp"
#include "staged.hpp"
extern "C" int staged(int m, int n, int doubled, int shifted, int x, int shift, int y, int workspace) {
  tunegen::staged::Problem problem;
  problem.m = m, problem.n = n;
  if (doubled >= 0) problem.double_ = doubled;
  if (shifted) problem.shifted = true;
  tunegen::staged::Tensors tensors;
  tensors.x = x, tensors.shift = shift, tensors.y = y;
  return tunegen::staged::run(problem, tensors, CUstream(77), workspace);
}
"""

WIDE_CALLER = """
#include "wide.hpp"
extern "C" int wide(int m, int with_factor) {
  tunegen::wide::Tensors tensors;
  tensors.x = 1024, tensors.totals = 2048, tensors.places = 4096;
  if (with_factor) tensors.factor = 1.5f;
  return tunegen::wide::run({m, 6}, tensors, CUstream(77), 8192);
}
"""

ROUNDING = {"m": 256, "n": 256, "k": 512}
ROUNDING_CALLER = """
#include "a8.hpp"
extern "C" int rounding(int m, const char* activations) {
  tunegen::w4a8::Problem problem;
  problem.m = m, problem.n = 256, problem.k = 512, problem.activations = activations, problem.bias = true;
  tunegen::w4a8::Tensors tensors;
  tensors.x = 1024, tensors.codes = 2048, tensors.groups = 3072, tensors.row_scales = 4096, tensors.bias = 5120;
  tensors.y = 6144;
  return tunegen::w4a8::run(problem, tensors, CUstream(77), 8192);
}
"""

PACKER = """
#include "HEADER"
static tunegen::OP::Packed packed;
extern "C" int pack_OP(int n, int k, const char* format, int group_size, const char* scale_type,
                       const uint8_t* codes, const void* scales, const uint8_t* zeros, const float* global_scales) {
  tunegen::OP::Problem problem;
  problem.n = n, problem.k = k, problem.format = format, problem.zero_point = zeros != nullptr;
  if (group_size) problem.group_size = group_size;
  if (scale_type) problem.scale_type = scale_type;
  return tunegen::OP::pack(problem, {codes, scales, zeros, global_scales}, &packed);
}
template <class T>
bool holds(const std::vector<T>& items, const void* bytes, size_t count) {
  return items.size() * sizeof(T) == count && !std::memcmp(items.data(), bytes, count);
}
extern "C" int same_OP(int which, const void* bytes, int count) {
  if (which == 2) return holds(packed.row_scales, bytes, count);
  return holds(which ? packed.groups : packed.codes, bytes, count);
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Five exports, one of them of a user's op from a table of its own."""
    folder = tmp_path_factory.mktemp("cpp")
    with loaded(STAGED, WIDE), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEGEN_CACHE", str(folder / "cache"))
        patch.delenv("TUNEGEN_TABLE", raising=False)
        db = folder / "none.db"
        serve_staged_winners(folder / "table.json")
        tunegen.export(folder / "staged.hpp", op="staged", variants=[{"shifted": True}], db=db)
        tunegen.export(folder / "kernels.hpp", problems=[{"m": 1, "n": 64, "k": 128}], gpu="sm_90a", db=db)
        eight_bits = [{"m": 1, "n": 64, "k": 128} | kind for kind in ({"format": "int8"}, {"activations": "fp8"})]
        tunegen.export(folder / "w8.hpp", problems=eight_bits, gpu="sm_90a", db=db)
        options = {"template": "w4a8_wgmma", "variants": [{"bias": True}], "gpu": "sm_90a", "db": db}
        tunegen.export(
            folder / "a8.hpp", problems=[ROUNDING | {"activations": each} for each in ACTIVATIONS], **options
        )
        tunegen.export(folder / "wide.hpp", op="wide", problems=[{"m": 64, "n": 6}], gpu="sm_86", db=db)
    return folder


@pytest.fixture(scope="module")
def library(folder):
    """All the headers in one program."""
    (folder / "staged.cpp").write_text(STAGED_CALLER)
    for op, header in (("w4a16", "kernels.hpp"), ("w8a16", "w8.hpp")):
        (folder / f"{op}.cpp").write_text(PACKER.replace("OP", op).replace("HEADER", header))
    (folder / "wide.cpp").write_text(WIDE_CALLER)
    (folder / "rounding.cpp").write_text(ROUNDING_CALLER)
    sources = ["rounding.cpp", "staged.cpp", "wide.cpp", "w4a16.cpp", "w8a16.cpp", SUPPORT / "fake_driver.cpp"]
    gxx(folder, "-shared", "-fPIC", "-Wl,-Bsymbolic", *sources, "-oall.so")
    library = ctypes.CDLL(str(folder / "all.so"))
    library.fake_events.restype = ctypes.c_char_p
    return library


def use_gpu(library, gpu):
    library.fake_context(gpu.name.encode(), int(gpu.arch[3:5]), gpu.sms)
    library.fake_events()


def use_signatures(library, kernel):
    for each in kernel.launch.passes:
        letters = ("t" if not isinstance(arg, str) else "i" if arg == "m" else "p" for arg in each.args)
        library.fake_signature(each.entry.encode(), "".join(letters).encode())


def call(library, m, n=32, doubled=-1, shifted=False, workspace=0, **addresses):
    addresses = ADDRESSES | ({} if shifted else {"shift": 0}) | addresses
    status = library.staged(m, n, doubled, shifted, *addresses.values(), workspace)
    return CUresult(status), [json.loads(line) for line in library.fake_events().splitlines()]


def described(each, m, addresses):
    def argument(arg):
        if isinstance(arg, str):
            return addresses[arg]
        shape = [extent_at(size, m) for size in arg.shape]
        return [addresses[arg.tensor], arg.item_bytes, shape, list(arg.pitches), list(arg.box), arg.swizzle]

    grid = [extent_at(size, m) for size in each.grid]
    same = {name: getattr(each, name) for name in ("entry", "shared_bytes", "cluster", "dependent")}
    return same | {"args": list(map(argument, each.args)), "grid": grid, "block": list(each.block), "stream": STREAM}


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(("gpu", "m"), [(ODD_GPU, 1), (ODD_GPU, 4), (ODD_GPU, 5), (ODD_GPU, 5000), (OTHER_GPU, 3)])
def test_the_header_carries_out_the_winners_launch(library, gpu, m, shifted):
    with loaded(STAGED):
        problem = get_op("staged").problem(m=m, n=32, shifted=shifted)
        kernel = families()["staged"].render(problem, gpu, {"THREADS": STAGED_THREADS[gpu, problem.bucketed().m]})
    use_signatures(library, kernel)
    use_gpu(library, gpu)

    def launches(workspace):
        addresses = ADDRESSES | {"m": m, "unused": workspace, "copy": workspace + 256}
        return [described(each, m, addresses) for each in kernel.launch.passes]

    cubin = {"load": sum(i * byte for i, byte in enumerate(cached_cubin(kernel.source, gpu.arch), 1))}
    allocation = {"allocate": 256 + -(-128 * m // 256) * 256, "stream": STREAM}
    first = [allocation, cubin, *launches(2**30), {"free": 2**30, "stream": STREAM}]
    assert call(library, m, shifted=shifted) == (CUresult.CUDA_SUCCESS, first)
    assert call(library, m, doubled=0, shifted=shifted, workspace=8192) == (CUresult.CUDA_SUCCESS, launches(8192))


@pytest.mark.parametrize(
    ("gpu", "arguments", "error"),
    [
        (OTHER_GPU, {"m": 5}, "NOT_SUPPORTED"),
        (OTHER_GPU, {"m": -1}, "NOT_SUPPORTED"),
        (ODD_GPU, {"m": 1, "n": 64}, "NOT_SUPPORTED"),
        (ODD_GPU, {"m": 1, "doubled": 1}, "NOT_SUPPORTED"),
        (Gpu("NVIDIA A10", "sm_86", 36), {"m": 1}, "NO_BINARY_FOR_GPU"),
        (Gpu("NVIDIA A40", "sm_86", 72), {"m": 1}, "NO_BINARY_FOR_GPU"),
        (ODD_GPU, {"m": 1, "x": 0}, "INVALID_VALUE"),
        (ODD_GPU, {"m": 1, "y": 4098}, "INVALID_VALUE"),
        (ODD_GPU, {"m": 1, "shift": 2048}, "INVALID_VALUE"),
    ],
)
def test_what_is_not_covered_is_an_error_and_launches_nothing(library, gpu, arguments, error):
    use_gpu(library, gpu)
    assert call(library, **arguments) == (getattr(CUresult, f"CUDA_ERROR_{error}"), [])


def test_the_header_passes_scalars_and_numbers_and_clears_what_is_zeroed(library):
    use_gpu(library, OTHER_GPU)
    library.fake_signature(b"wide", b"pfpipppipif")
    assert CUresult(library.wide(100, False)) == CUresult.CUDA_ERROR_INVALID_VALUE
    assert CUresult(library.wide(0, True)) == CUresult.CUDA_ERROR_NOT_SUPPORTED  # `places` would have an element
    assert not library.fake_events()
    assert library.wide(2**30, True) == 0
    clear_visits, clear_totals, _, launch = map(json.loads, library.fake_events().splitlines())
    assert clear_visits == {"set": 8192, "to": 0, "bytes": 2**32 + 4, "stream": STREAM}
    assert clear_totals == {"set": 2048, "to": 0, "bytes": 2**32, "stream": STREAM}
    assert launch["args"] == [1024, 1.5, 2048, -3, 4096, 2**40, 8192, 2**30, 6 * 2**30, 6, 0.5]
    assert (launch["grid"], launch["block"]) == ([9, 1, 1], [16, 4, 2])


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_the_header_rounds_x_into_its_workspace_and_then_multiplies(library, activations):
    gpu, m = Gpu.of_architecture("sm_90a"), 200
    config = tunegen.lookup("w4a8", gpu=gpu.name, template="w4a8_wgmma", activations=activations, **ROUNDING).config
    problem = get_op("w4a8").problem(**ROUNDING, activations=activations, bias=True)
    kernel = families()["w4a8_wgmma"].render(problem, gpu, config)
    use_signatures(library, kernel)
    use_gpu(library, gpu)
    assert library.rounding(m, activations.encode()) == 0
    addresses = {name: 1024 * place for place, name in enumerate(problem.tensors, 1)}
    addresses |= {"m": m, "rounded_x": 8192, "x_scales": 8192 + m * 512}
    _, *launches = map(json.loads, library.fake_events().splitlines())
    assert launches == [described(each, m, addresses) for each in kernel.launch.passes]


def test_no_rows_is_no_work(library):
    use_gpu(library, ODD_GPU)
    assert call(library, 0, x=0, y=0) == (CUresult.CUDA_SUCCESS, [])


def address(tensor):
    return None if tensor is None else ctypes.c_void_p(tensor.data_ptr())


@pytest.mark.parametrize(("format", "scale_type"), [(f, t) for f in FORMATS.values() for t in f.scale_types])
@given(n=st.integers(1, 40), k=st.integers(1, 600), data=st.data())
def test_cpp_packs_the_same_bytes_as_python(library, format, scale_type, n, k, data):
    group_size = data.draw(st.sampled_from(format.group_sizes))
    by_group = (n, 1 if group_size == -1 else -(-k // group_size))
    torch.manual_seed(n * k)
    codes = torch.randint(2**format.bits, (n, k), dtype=torch.uint8)
    codes[format.decode(codes, None).isnan()] = 0
    size = data.draw(st.sampled_from([0.0, 2.0**-120, 2.0**-20, 1.0, 50.0]))
    scales = (size * torch.randn(by_group)).to(SCALE_DTYPES[scale_type])
    optional = data.draw(st.booleans())
    zeros = torch.randint(2**format.bits, by_group).byte() if optional and format.has_zero_points else None
    global_scales = torch.rand(n) if optional and format.name == "nvfp4" else None

    unless_default = (
        0 if group_size == format.group_sizes[0] else group_size,
        None if scale_type == format.scale_types[0] else scale_type.encode(),
    )
    pointers = map(address, (codes, scales, zeros, global_scales))
    assert library[f"pack_{format.op}"](n, k, format.name.encode(), *unless_default, *pointers) == 0
    expected = pack(format.name, group_size, codes, scales, zeros, global_scales).tensors
    for which, (name, tensor) in enumerate(expected.items()):
        assert library[f"same_{format.op}"](which, address(tensor), tensor.nbytes), name


def test_cpp_refuses_to_pack_what_is_not_a_weight(library):
    codes, scales = torch.full((1, 16), 16, dtype=torch.uint8), torch.ones(1)
    assert library.pack_w4a16(1, 16, b"int4", 0, None, address(codes), address(scales), None, None)
    assert library.pack_w4a16(1, 16, b"int3", 0, None, address(codes.zero_()), address(scales), None, None)
    assert library.pack_w4a16(1, 16, b"int4", 0, None, address(codes), None, None, None)
    assert library.pack_w4a16(1, 16, b"int8", 0, None, address(codes), address(scales), None, None)
    assert library.pack_w8a16(1, 16, b"int4", 0, None, address(codes), address(scales), None, None)
    assert library.pack_w8a16(1, 16, b"fp8", 0, None, address(codes), address(scales), address(codes), None)
    assert library.pack_w8a16(1, 16, b"fp8", 0, None, address(codes.fill_(0x7F)), address(scales), None, None)


def test_the_example_program_compiles(folder):
    gxx(folder, "-c", EXAMPLES / "linear.cpp")
    assert (folder / "linear.o").stat().st_size
