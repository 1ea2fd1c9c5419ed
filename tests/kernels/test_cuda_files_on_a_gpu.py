import runpy

import pytest
import torch
from support.authors import loaded
from support.cuda_files import SOFTMAX

import tunegen

pytestmark = pytest.mark.gpu

ATOMIC_SUMS = {
    "op.py": """import tunegen

class Sums(tunegen.Op):
    name, fields = "sums", {"m": tunegen.Size(), "n": tunegen.Size()}
    zeroed, repeatable, reference = ("y",), False, None

    def tensors(self, p):
        return {"x": tunegen.Spec((p.m, p.n), "float32"), "y": tunegen.Spec((p.n,), "float32")}
""",
    "sums.cu": """constexpr int ROWS = 1;
__global__ void sums(const float* x, float* y, size_t m, short n, bool negate, const int* unused) {
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= n || unused) return;
  float sum = 0;
  for (size_t row = blockIdx.x * ROWS; row < std::min<size_t>(m, (blockIdx.x + 1) * ROWS); ++row)
    sum += x[row * n + column];
  atomicAdd(y + column, negate ? -sum : sum);
}
""",
    "sums.toml": """op = "sums"
source = "sums.cu"
defines = ["ROWS"]
knobs.ROWS.values = [2, 4, 16]

[launch]
kernel = "sums"
args = ["x", "y", "M", "N", "true", "nullptr"]
grid = ["ceil_div(M, ROWS)", "ceil_div(N, 128)"]
threads = 128
""",
}


def test_a_file_with_atomics_a_constant_and_no_reference_is_tuned_and_served(tmp_path):
    for name, text in ATOMIC_SUMS.items():
        (tmp_path / name).write_text(text)
    x = torch.randn(37, 300, device="cuda")
    with loaded(tmp_path):
        assert tunegen.tune("sums", m=37, n=300, budget=3).template == "sums"
        torch.testing.assert_close(tunegen.run("sums", {"x": x}, m=37, n=300), -x.sum(0))


def test_the_example_runs_from_its_python_export_and_is_traced(tmp_path, cli):
    x = torch.randn(9, 1000, device="cuda").bfloat16()
    with loaded(SOFTMAX):
        served = tunegen.run("softmax", {"x": x, "scale": 0.5}, m=9, n=1000)
        tunegen.export(tmp_path / "kernels.py", op="softmax", problems=[{"m": 9, "n": 1000}])
        traced = cli("trace", "--op", "softmax", "--shape", "9x1000", "-o", tmp_path / "trace.json", "--json")
    torch.testing.assert_close(served, (0.5 * x.double()).softmax(-1).bfloat16())
    exported = runpy.run_path(tmp_path / "kernels.py")["run"]
    assert torch.equal(exported("softmax", {"x": x, "scale": 0.5}, m=9, n=1000), served)
    assert {row["phase"] for row in traced.data["phases"]} >= {"load", "compute", "epilogue"}
