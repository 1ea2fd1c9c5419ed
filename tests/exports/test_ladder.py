"""The `if` ladder of a `.cu` family."""

import ast
import ctypes
import re
import shutil
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.authors import ODD_GPU, command, gxx, loaded
from support.cuda_files import SOFTMAX, edit, nvcc, softmax_with, store_winner
from support.stored_rows import A100

import tunegen
from tunegen.exports.cpp_expressions import translate
from tunegen.kernels.cuda_files.expressions import BUILT_IN_NAMES

WINNERS = {
    (16, 4096): {"THREADS": 512, "LOADS": 1},
    (256, 4096): {"THREADS": 128, "LOADS": 4, "ROWS": 2},
    (4096, 1000): {"THREADS": 32, "LOADS": 4, "ROWS": 8},
}
DESCRIPTION = "softmax.toml"


@pytest.fixture
def folder(tmp_path):
    with loaded():
        yield shutil.copytree(SOFTMAX, tmp_path / "softmax")


def exported(folder, **more_knobs):
    tunegen.load_folder(folder)
    for (m, n), knobs in WINNERS.items():
        store_winner("softmax", {"m": m, "n": n}, **knobs, **more_knobs)
    return tunegen.export(format="ladder")


def printed_by(folder, program):
    (folder / "main.cpp").write_text(program)
    gxx(folder, "-Wno-error", "main.cpp", "-o", "main")
    return subprocess.run([folder / "main"], capture_output=True, text=True, check=True).stdout.splitlines()


def test_it_reads_like_one_written_by_hand_and_nvcc_builds_it(folder):
    ladder = exported(folder)
    assert ladder.splitlines()[1:] == [
        "// It needs <stdexcept>, and in scope: m, n, x, y, scale, stream.",
        "if (m > 256 && n == 1000) {  // 2.50 us",
        "  softmax_rows<32, 8, 4><<<(m + 7) / 8, dim3(32, 8), 0, stream>>>(x, y, m, n, scale);",
        "} else if (m <= 16 && n == 4096) {  // 2.50 us",
        "  softmax_rows<512, 1, 1><<<m, dim3(512, 1), 0, stream>>>(x, y, m, n, scale);",
        "} else if (m > 16 && m <= 256 && n == 4096) {  // 2.50 us",
        "  softmax_rows<128, 2, 4><<<(m + 1) / 2, dim3(128, 2), 0, stream>>>(x, y, m, n, scale);",
        "} else if (n % 8 == 0 && n <= 16384) {  // the default",
        "  softmax_rows<256, 1, 8><<<m, dim3(256, 1), 0, stream>>>(x, y, m, n, scale);",
        "} else {",
        '  throw std::invalid_argument("softmax has no kernel for this problem");',
        "}",
    ]
    nvcc(folder, softmax_with(ladder), "-arch=sm_90a", "-c")


def test_clusters_shared_memory_early_starts_and_cleared_memory_build_too(folder):
    edit(folder / DESCRIPTION, "threads =", 'shared_bytes = "N * ROWS"\ncluster = 2\ndependent = true\nthreads =')
    edit(folder / "op.py", "    scalars", '    zeroed = ("y",)\n    scalars')
    ladder = exported(folder)
    assert "cudaMemsetAsync(y, 0, m * 2000, stream);" in ladder
    assert "MaxDynamicSharedMemorySize, n * 8);" in ladder and "clusterDim = {2, 1, 1}" in ladder
    assert "the default" not in ladder  # the size of y is known only for the problems that were exported
    nvcc(folder, softmax_with(ladder), "-arch=sm_90a", "-c")


def test_a_size_that_is_compiled_in_is_tested_on_the_default_rung_too(folder):
    edit(folder / DESCRIPTION, "ROWS, LOADS>", "ROWS, LOADS, N>")
    defaults = re.findall(r"if \((.*)\) {  // the default\n  (\S+ \S+ \S+ \d+)", exported(folder))
    assert defaults == [(f"n == {n}", f"softmax_rows<256, 1, 8, {n}") for n in (1000, 4096)]


def test_what_cannot_be_said_in_cpp_is_worked_out_for_each_problem(folder):
    edit(folder / DESCRIPTION, '"N", "scale"', '"N.bit_length()", "scale"')
    ladder = exported(folder)
    assert "(x, y, m, 10, scale)" in ladder and "(x, y, m, 13, scale)" in ladder
    assert "the default" not in ladder


def test_winners_that_differ_in_a_define_make_no_ladder(folder):
    edit(folder / DESCRIPTION, "[knobs]", 'defines = ["FAST"]\n[knobs]\nFAST.values = [0, 1]')
    assert "built with FAST=1" in exported(folder, FAST=1)
    store_winner("softmax", {"m": 1, "n": 8}, FAST=0)
    with pytest.raises(tunegen.TunegenError, match="differ in FAST"):
        tunegen.export(format="ladder")


def test_it_is_for_one_gpu_whose_name_stays_a_comment(folder):
    exported(folder)
    store_winner("softmax", {"m": 1, "n": 8}, A100)
    with pytest.raises(tunegen.TunegenError, match="one GPU"):
        tunegen.export(format="ladder")
    store_winner("softmax", {"m": 1, "n": 16}, ODD_GPU)
    heading, _, _ = tunegen.export(format="ladder", gpu=ODD_GPU.name).partition("if (m <= 16 && n == 16)")
    assert all(line.startswith("// ") and "\\" not in line for line in heading.splitlines())


def test_the_command_finds_the_family_and_marks_what_is_not_tuned(folder, cli):
    done = cli("export", "--from", folder, "-o", folder / "ladder.inc", "--shape", "1x64", "--gpu", "sm_80")
    assert done.status == 0, done.err
    assert "if (m <= 16 && n == 64) {  // not tuned" in (folder / "ladder.inc").read_text()
    for words, says in [
        (["--format", "ladder", "--template", "mm_mma"], "a .cu file"),
        (["--format", "ladder"], "no winners"),
        (["--template", "sofmax"], "no family 'sofmax'"),
        (["--format", "ladder", "-o", folder / "softmax.cu", "--shape", "1x64", "--gpu", "sm_80"], "is an input"),
    ]:
        done = cli("export", "--from", folder, *words)
        assert done.status == 1 and says in done.err


def test_an_export_may_be_held_to_one_family_and_cover_several_gpus(cli):
    rows = cli("export", "--template", "w4a16_wgmma", "--gpu", "H100", "--gpu", "H200", "--json").data["entries"]
    assert {row["template"] for row in rows} == {"w4a16_wgmma"}
    assert len({row["gpu"]["name"] for row in rows}) == 2
    assert cli("export", "--mine", "--json").data["entries"] == []


def _combined(inner):
    forms = ["({} + {})", "({} * {})", "({} // ({} + 1))", "({} % ({} + 1))", "ceil_div({}, {} + 1)", "min({}, {})"]
    forms += ["round_up({}, {} + 1)", "max({}, {})", "(9 if {} < {} <= 7 else 2)", "(5 if not {} or {} > 3 else 0)"]
    forms += ["(10000 - ({} % 9 - {} % 9)) % 7"]
    return st.builds(str.format, st.sampled_from(forms), inner, inner)


def test_cpp_gives_what_python_gives(tmp_path):
    texts = []
    given(st.recursive(st.sampled_from(["N", "K", "TILE", "1", "3"]), _combined, max_leaves=6))(
        lambda text: texts.append(text)
    )()
    values = BUILT_IN_NAMES | {"N": 11, "K": 6, "TILE": 4}
    trees = [ast.parse(text, mode="eval").body for text in texts]
    lines = [f'printf("%d\\n", {translate(tree, values, {"N": "n", "K": "k"}).text});' for tree in trees]
    program = "#include <cstdio>\nint main() { int n = 11, k = 6;\n" + "\n".join(lines) + "}"
    assert printed_by(tmp_path, program) == [str(eval(text, values)) for text in texts]


@pytest.mark.gpu
def test_the_tuned_example_and_its_ladder_give_the_same_bits(folder):
    shapes = [word for m, n in WINNERS for word in ("--shape", f"{m}x{n}")]
    assert command("tune", "--from", folder, "--op", "softmax", *shapes, "--budget", 12) == 0
    assert [tunegen.lookup("softmax", m=m, n=n).match for m, n in WINNERS] == ["exact"] * 3
    print(ladder := tunegen.export(format="ladder"))
    arch = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    nvcc(folder, softmax_with(ladder), arch, "-shared", "-Xcompiler=-fPIC", "-o", "softmax.so")
    built = ctypes.CDLL(str(folder / "softmax.so")).softmax
    built.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_int, ctypes.c_int, ctypes.c_float, ctypes.c_void_p]
    built.restype = None

    def by_ladder(x):
        y = torch.full_like(x, float("nan"))
        built(x.data_ptr(), y.data_ptr(), *x.shape, 0.3, torch.cuda.current_stream().cuda_stream)
        torch.testing.assert_close(y, (0.3 * x.double()).softmax(-1).to(y.dtype))
        return y

    for m, n in [*WINNERS, (3, 4096), (201, 4096), (5003, 1000)]:
        x = torch.randn(m, n, device="cuda").bfloat16()
        assert torch.equal(by_ladder(x), tunegen.run("softmax", {"x": x, "scale": 0.3}, m=m, n=n))
    by_ladder(torch.randn(7, 520, device="cuda").bfloat16())  # on the default rung
