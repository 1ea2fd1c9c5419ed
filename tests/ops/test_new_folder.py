"""`tunegen new`: copies of built-in families, descriptions of CUDA files, and failures."""

import resource
import subprocess
import sys
import tomllib

import pytest
from support.authors import command, legal_case, loaded
from support.cuda_files import SOFTMAX, render
from support.stored_rows import H100

import tunegen
from tunegen.kernels import templating
from tunegen.kernels.compiler import compile_kernel
from tunegen.ops import families, get_op

TWO_KERNELS = """#include <cuda_fp16.h>
#define UNROLL 4  // a comment
namespace mine {
__global__ void clear(float* y) { *y = 0; }
template <typename T, int kBlockSize = 64, bool FAST, int N>
__global__ void __launch_bounds__(kBlockSize) axpy(const T* __restrict__ in, T* Y, size_t n, double alpha) {
  for (int i = 0; i < UNROLL; ++i) Y[i] = in[i];
}
}
void run(half* x) { mine::axpy<half, 256, true, 8><<<1, 256>>>(x, x, 1, 2); }
"""


@pytest.mark.parametrize("like", families())
def test_a_copy_of_a_built_in_family_is_the_same_code_and_needs_no_built_in_part(like, tmp_path, monkeypatch):
    assert command("new", tmp_path / "my_copy", "--like", like) == 0
    problem, config = legal_case(families()[like], H100)
    original = families()[like].render(problem, H100, config)
    monkeypatch.setattr(templating, "TEMPLATES", tmp_path)
    with loaded(tmp_path / "my_copy"):
        copy = families()["my_copy"].render(problem, H100, config)
    assert copy.code_hash == original.code_hash
    if like == "w4a16_decode":  # the copy has #line directives, which the hash does not see
        assert compile_kernel(copy, H100.arch) == compile_kernel(original, H100.arch)


def test_a_description_of_the_example_compiles_as_it_is_written(tmp_path):
    assert command("new", tmp_path / "mine", "--cuda", SOFTMAX / "softmax.cu") == 0
    assert sorted(path.name for path in (tmp_path / "mine").iterdir()) == ["mine.toml", "op.py"]
    with loaded(tmp_path / "mine"):
        assert families()["mine"].space.knobs == {"THREADS": (32, 256), "ROWS": (4, 1), "LOADS": (4, 8)}
        problem = get_op("mine").problem(m=2, n=8)
        assert (problem.output_name, problem.output, list(problem.op.scalars)) == ("y", ((2, 8), "bfloat16"), ["scale"])
        assert command("tune", "--from", tmp_path / "mine", "--op", "mine", "--shape", "2x8", "--dry-run") == 0


def test_a_description_follows_namespaces_types_macros_and_names(tmp_path, cli):
    (source := tmp_path / "two.cu").write_text(TWO_KERNELS)
    assert "it has mine::clear, mine::axpy" in cli("new", tmp_path / "mine", "--cuda", source).err
    assert cli("new", tmp_path / "mine", "--cuda", source, "--kernel", "axpy").status == 0
    described = tomllib.loads((tmp_path / "mine/mine.toml").read_text())
    assert (described["source"], described["defines"]) == ("../two.cu", ["UNROLL"])
    assert described["launch"]["kernel"] == "mine::axpy<half, K_BLOCK_SIZE, FAST, KNOB_N>"
    assert cli("new", tmp_path / "other", "--cuda", source, "--kernel", "clear").status == 0
    with loaded(tmp_path / "mine", tmp_path / "other"):
        assert get_op("mine").problem(n=8).tensors == dict.fromkeys(["in", "Y"], tunegen.Spec((8,), "float16"))
        assert b"axpyI6__halfLi64ELb1ELi8E" in compile_kernel(render("mine", {"n": 8}), "sm_80").cubin
        assert b"_ZN4mine5clear" in compile_kernel(render("other", {"n": 8}), "sm_80").cubin


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("--cuda lost.cu", "lost.cu"),
        ("--cuda host.cu", "no __global__"),
        ("--cuda host.cu --like mm_mma", "together"),
        ("--kernel k", "--cuda"),
    ],
)
def test_a_file_that_cannot_be_described_leaves_nothing(tmp_path, monkeypatch, cli, words, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "host.cu").write_text("int main() {}")
    done = cli("new", "mine", *words.split())
    assert done.status == 1 and says in done.err
    assert not (tmp_path / "mine").exists()


def test_a_full_disk_leaves_nothing_and_the_command_can_be_run_again(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # the last of the three files is longer

    words = [sys.executable, "-B", "-m", "tunegen", "new", tmp_path / "kernels" / "mine"]
    done = subprocess.run(words, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "nothing was written" in done.stderr
    assert list(tmp_path.iterdir()) == []
    assert command(*words[4:]) == 0
