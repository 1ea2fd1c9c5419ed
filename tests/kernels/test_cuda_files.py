"""Families that are a plain `.cu` file."""

import codecs
import itertools
import re
import shutil
from importlib.util import find_spec

import pytest
from support.authors import command, loaded
from support.checkpoints import shared_folder
from support.cuda_files import SOFTMAX, edit, render, softmax_with, store_winner
from support.stored_rows import H100

import tunegen
from tunegen.kernels import compiler
from tunegen.kernels.compiler import cached_binary, compile_kernel
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import Number, PerRows
from tunegen.ops import families, get_op
from tunegen.reports.trace.build import traced_kernel

FIELDS = {"m": 200, "n": 1000}
SOURCE, DESCRIPTION = "softmax.cu", "softmax.toml"
GEMV = """op = "nvfp4_gemv"
source = "gemv.cu"
flags = ["-O3", "-DNUM_ENTRIES=1000"]
let.WIDTH = "min(BLOCK_K // 16, 128)"
require = ["M % BLOCK_M == 0", "K // 2 % BLOCK_K == 0", "BLOCK_M * WIDTH >= 128", "B_ROWS == 128"]

[knobs]
BLOCK_M = { values = [4, 8, 16, 32], default = 32 }
BLOCK_K = { values = [128, 256, 512, 1024] }

[launch]
kernel = "kernel<BLOCK_M, BLOCK_K, false>"
args = ["a", "b", "sfa", "sfb", "c", "L", "M", "K // 2", "nullptr"]
grid = ["M // BLOCK_M", "L"]
threads = 128
"""
CUTE = """#include <cute/tensor.hpp>
using namespace cute;

template <int TILE> __global__ void copy_tiles(const bfloat16_t* x, bfloat16_t* y, int m, int n) {
  auto tile_of = [&](auto* start) { return local_tile(make_tensor(start, m * n), Shape<Int<TILE>>{}, blockIdx.x); };
  auto share_of = [&](auto tile) { return local_partition(tile, Layout<_32>{}, threadIdx.x); };
  copy(share_of(tile_of(x)), share_of(tile_of(y)));
}
"""


@pytest.fixture
def folder(tmp_path):
    with loaded():
        yield shutil.copytree(SOFTMAX, tmp_path / "my kernels é")


def binary(folder, **knobs):
    tunegen.load_folder(folder)
    return cached_binary(render("softmax", FIELDS, **knobs), H100.arch)


def test_knobs_become_template_arguments_and_the_description_a_launch(folder):
    cubin, launch = binary(folder, THREADS=64, ROWS=4, LOADS=2)
    (only,) = launch.passes
    assert only.entry.startswith("_Z12softmax_rowsILi64ELi4ELi2EE") and only.entry.encode() in cubin
    assert only.args == ("x", "y", Number("int64", PerRows()), Number("int64", 1000), "scale")
    assert (only.grid, only.block, launch.scalars) == ((PerRows(4), 1, 1), (64, 4, 1), {"scale": "float32"})


def test_the_cache_gives_back_the_symbol_with_the_cubin(folder, monkeypatch):
    first = binary(folder)
    monkeypatch.delattr(compiler, "compile_cubin")
    assert binary(folder) == first


def test_require_prefer_and_the_limits_of_a_block_sift_the_space(folder):
    tunegen.load_folder(folder)
    family, problem = families()["softmax"], get_op("softmax").problem(m=1, n=8192)
    knobs = family.space.knobs
    every = [dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values())]
    legal = [c for c in every if c["THREADS"] * c["LOADS"] >= 1024 >= c["THREADS"] * c["ROWS"]]
    assert family.candidates(problem, H100, promising=False) == legal
    assert family.candidates(problem, H100, promising=True) == [c for c in legal if c["THREADS"] * c["LOADS"] == 1024]
    with pytest.raises(tunegen.TunegenError, match=r"it needs N <= 8 \* THREADS \* LOADS"):
        tunegen.lookup("softmax", m=1, n=10**6, gpu="sm_80")


@pytest.mark.parametrize(
    ("file", "line"),
    [
        (SOURCE, ""),
        (SOURCE, "#define GAIN 7"),
        (SOURCE, "#ifndef GAIN\n#define GAIN 7\n#endif"),
        (SOURCE, "static constexpr float OTHER = 1, GAIN = (2 + 5), LAST = 3;"),
        ("own.h", "#define GAIN \\\n 7"),
        ("own.h", "constexpr float GAIN = 7;"),
    ],
)
def test_a_define_takes_the_place_of_the_files_own_value(folder, file, line):
    (folder / "own.h").write_text(line * (file == "own.h"))
    edit(folder / SOURCE, "struct alignas", f'#include "own.h"\n{line * (file == SOURCE)}\nstruct alignas')
    edit(folder / SOURCE, "1 / sum;", "1 / sum; static_assert(GAIN == WANTED);")
    edit(
        folder / DESCRIPTION,
        "[knobs]",
        'defines = ["GAIN"]\nflags = ["-DWANTED=0.5"]\n[knobs]\nGAIN.values = [0.5, 7.0]',
    )
    assert binary(folder, GAIN=0.5).cubin
    with pytest.raises(tunegen.TunegenError, match="static assertion failed"):
        binary(folder, GAIN=7.0)


def test_winners_go_stale_with_device_code_and_headers_but_not_with_host_code(folder):
    (folder / "own.h").write_text("constexpr float ONE = 1;\ninline void check(cudaError_t e) { exit(e); }\n")
    edit(folder / SOURCE, "struct alignas", '#include "own.h"\nstruct alignas')
    edit(folder / SOURCE, "1 / sum", "ONE / sum")
    before = binary(folder)
    store_winner("softmax", FIELDS)

    def match_after(file, old, new):
        edit(folder / file, old, new)
        tunegen.load_folder(folder)
        return tunegen.lookup("softmax", **FIELDS, gpu=H100.name).match

    (folder / "ladder.inc").write_text("return;\n")
    assert match_after(SOURCE, "  if (n <= 1024)", '#include "ladder.inc"\n  if (n <= 512)') == "exact"
    assert match_after("own.h", "exit(e)", "abort()") == "exact"
    assert match_after("own.h", "ONE = 1", "ONE = 2") == "stale"
    assert binary(folder).cubin != before.cubin
    assert match_after("own.h", "ONE = 2", "ONE = 1") == "exact"
    assert match_after(SOURCE, "step = 16", "step = 8") == "stale"


def test_what_nvcc_gives_a_file_needs_no_include(folder):
    edit(folder / SOURCE, "#include <cstdint>", "#include <torch/extension.h>")
    edit(folder / SOURCE, "top = -INFINITY", "top = std::numeric_limits<float>::lowest()")
    edit(folder / SOURCE, "const int loads_in_row", '__asm__ __volatile__(""); const uint loads_in_row')
    assert binary(folder).cubin


def test_the_file_may_lie_elsewhere_and_be_saved_on_windows(folder):
    with loaded(folder):
        before = render("softmax", FIELDS).code_hash
    text = (folder / SOURCE).read_text().replace("\n", "\r\n")
    (folder / SOURCE).unlink()
    (folder.parent / "é 1.cu").write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16-le"))
    edit(folder / DESCRIPTION, SOURCE, "../é 1.cu")
    (folder / "pyproject.toml").write_text('[tool.other]\nsource = "nothing of ours"\n')
    assert binary(folder).cubin
    assert render("softmax", FIELDS).code_hash == before


@pytest.mark.parametrize(
    ("file", "old", "new", "says"),
    [
        (SOURCE, "1 / sum", "1 / total", "total"),
        (SOURCE, "const float inverse", 'asm("tcgen05.wait::ld.sync.aligned;"); const float inverse', "tcgen05"),
        (DESCRIPTION, SOURCE, "lost.cu", "no file .*lost.cu"),
        (DESCRIPTION, "N <= 8", "N && 8", "not a Python expression"),
        (DESCRIPTION, "N <= 8", "n <= 8", "'n' is undefined; there are M, N"),
        (DESCRIPTION, "N <= 8", "N // 0 <= 8", "by zero"),
        (DESCRIPTION, "require =", "requires =", "unknown key 'requires'"),
        (DESCRIPTION, "require =", 'defines = ["FAST"]\nrequire =', "must list some of THREADS"),
        (DESCRIPTION, "require =", 'let.N = "2"\nrequire =', "a new name"),
        (DESCRIPTION, "ROWS = {", "IDLE.values = [1]\nROWS = {", "IDLE is not used"),
        (DESCRIPTION, "threads =", "block =", "unknown key 'block'"),
        (DESCRIPTION, "softmax_rows<", "softmax_row<", "softmax_row"),
        (DESCRIPTION, "LOADS>", "LOADS", "name the kernel as C"),
        (DESCRIPTION, '"y", "m"', '"out", "m"', "'out' is not one of x, y, scale"),
        (DESCRIPTION, '"N", "scale"', '"N", "1"', "argument 5, 1, is a whole number"),
        (DESCRIPTION, '"N", "scale"', '"scale", "N"', "argument 4, scale, is float32"),
        (DESCRIPTION, '"N", "scale"', '"2 ** 40", "scale"', "argument 4"),
        (DESCRIPTION, '"y", "m"', '"m", "y"', "argument 2, m"),
        (DESCRIPTION, "ceil_div(m, ROWS)", "m // ROWS", "use m as"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(folder, file, old, new, says):
    line = edit(folder / file, old, new)
    with pytest.raises(tunegen.TunegenError, match=rf"^{re.escape(str(folder / file))}[:(]{line}\b.*{says}"):
        binary(folder)


def test_a_lost_argument_is_caught_by_the_compiler(folder):
    edit(folder / DESCRIPTION, ', "scale"]', "]")
    with pytest.raises(tunegen.TunegenError, match="does not take 4 arguments"):
        binary(folder)


def test_a_trace_has_the_kernels_span_and_the_phases_that_comments_name(folder):
    tunegen.load_folder(folder)
    family = families()["softmax"]
    traced = traced_kernel(family, get_op("softmax").problem(**FIELDS), H100, family.space.default)
    assert re.findall(r"\.mark\((\d)\);", traced.kernel.source) == ["1", "3", "4"]
    assert [(grid.blocks, grid.warps_in_block) for grid in traced.grids] == [(200, 8)]
    assert b"tunegen_trace_log" in compile_kernel(traced.kernel, H100.arch).cubin


def test_tables_and_both_code_exports_hold_it(folder):
    symbol = binary(folder, THREADS=128).launch.passes[0].entry
    store_winner("softmax", FIELDS, THREADS=128)
    texts = {kind: tunegen.export(format=kind, op="softmax", gpu=H100.name) for kind in ("json", "python", "cpp")}
    assert '"THREADS": 128' in texts["json"]
    assert symbol in texts["python"] and symbol in texts["cpp"]


def test_a_file_with_the_exported_ladder_pasted_in_is_the_same_kernel(folder):
    tunegen.load_folder(folder)
    store_winner("softmax", FIELDS)
    (folder / SOURCE).write_text(softmax_with(tunegen.export(format="ladder")))
    tunegen.load_folder(folder)
    assert tunegen.lookup("softmax", **FIELDS, gpu=H100.name).match == "exact"


@pytest.mark.parametrize("with_host_code", [False, True])
def test_a_leaderboard_kernel_compiles_unchanged_for_every_legal_config(folder, cli, with_host_code):
    (seed,) = shared_folder("seeds").glob("002_*.txt")
    source = seed.read_text().split('r"""')[1].split('"""')[0]
    if not with_host_code:
        source = re.sub(r"#include <(torch|ATen)/.*\n", "", source.partition("void gemv(")[0])
    (folder / "gemv.cu").write_text(source)
    (folder / "gemv.toml").write_text(GEMV)
    assert len(GEMV.splitlines()) <= 30
    words = ["--op", "nvfp4_gemv", "--template", "gemv", "--shape", "7168x16384x1", "--arch", "sm_100a"]
    done = cli("tune", "--from", folder, *words, "--dry-run")
    assert done.status == 0 and "BLOCK_K=" in done.out, done.err
    if with_host_code:
        fields, blackwell = {"m": 7168, "k": 16384}, Gpu.of_architecture("sm_100a")
        configs = families()["gemv"].candidates(get_op("nvfp4_gemv").problem(**fields), blackwell, promising=False)
        cubins = {compile_kernel(render("gemv", fields, blackwell, **c), "sm_100a").cubin for c in configs}
        assert len(cubins) == len(configs) == 13


def test_a_cute_kernel_compiles_in_a_dry_run(folder):
    cutlass = find_spec("cutlass_library")
    if cutlass is None:
        pytest.skip("needs nvidia-cutlass")
    (folder / SOURCE).write_text(CUTE)
    (folder / DESCRIPTION).write_text(f"""op = "softmax"
source = "softmax.cu"
include = ["{cutlass.submodule_search_locations[0]}/source/include"]
knobs.TILE.values = [128]
launch = {{ kernel = "copy_tiles<TILE>", args = ["x", "y", "m", "N"], grid = "per_rows(1, N // TILE)", threads = 32 }}
""")
    assert command("tune", "--from", folder, "--op", "softmax", "--shape", "16x1024", "--dry-run") == 0
