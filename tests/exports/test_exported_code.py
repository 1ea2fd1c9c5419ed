import runpy
import shutil

import pytest
import torch
from support.authors import EXAMPLES, STAGED, SUPPORT, build_linear_example, loaded, run_linear_example, without_tunegen

import tunegen
from tunegen.weights.weight import pack

pytestmark = pytest.mark.gpu


def test_a_cpp_program_gives_the_same_bits_as_linear(tmp_path):
    shapes = [(1, 512, 1024), (256, 512, 1024), (19, 200, 1000)]  # the last needs a first pass and a temporary
    build_linear_example(tmp_path, *({"m": m, "n": n, "k": k} for m, n, k in shapes))
    for m, n, k in shapes:
        x = torch.randn(m, k, device="cuda").bfloat16()
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
        scales = (0.01 + torch.rand(n, -(-k // 128), device="cuda")).bfloat16()
        y, _ = run_linear_example(tmp_path, x, codes, scales)
        assert torch.equal(y.view(torch.int16), tunegen.linear(x, pack("int4", 128, codes, scales)).view(torch.int16))


@pytest.mark.parametrize(("format", "activations"), [("int4", "int8"), ("fp8", None)])
def test_an_exported_module_gives_the_same_bits_as_linear_in_8_bits(format, activations, tmp_path):
    w, x = tunegen.quantize(torch.randn(4096, 512).bfloat16().cuda(), format), torch.randn(2000, 512).bfloat16().cuda()
    fields = {"m": 2000, "n": 4096, "k": 512} | ({"activations": activations} if activations else {"format": format})
    tunegen.export(tmp_path / "kernels.py", problems=[fields])
    run = runpy.run_path(str(tmp_path / "kernels.py"))["run"]
    y = run("w4a8" if activations else "w8a16", {"x": x, **w.tensors}, **fields)
    assert torch.equal(y, tunegen.linear(x, w, activations=activations))


def test_the_submission_passes_the_leaderboards_tests_without_tunegen(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "leaderboard.py"))
    (tmp_path / "submission.py").write_text(example["submission"]())
    shutil.copy(SUPPORT / "leaderboard_check.py", tmp_path)
    code = f"import leaderboard_check as c, submission as s; print(c.check(s.custom_kernel, {example['TESTS']}))"
    assert without_tunegen(tmp_path, code).split() == ["9"]


def test_an_exported_module_runs_every_kind_of_launch_and_checks_its_tensors(tmp_path):
    with loaded(STAGED):
        options = {"op": "staged", "problems": [{"m": 64, "n": 32}], "variants": [{"shifted": True}]}
        tunegen.export(tmp_path / "kernels.py", **options)
    run = runpy.run_path(str(tmp_path / "kernels.py"))["run"]
    x, shift = (torch.randint(1000, shape, dtype=torch.int32, device="cuda") for shape in ((77, 32), (32,)))
    assert torch.equal(run("staged", {"x": x}, m=77, n=32), x)
    assert run("staged", {"x": x[:0]}, m=0, n=32).shape == (0, 32)
    out = torch.zeros_like(x.T.contiguous()).T
    assert run("staged", {"shift": shift, "x": x}, out=out, m=77, n=32, shifted=True) is out
    assert torch.equal(out, x + shift)
    for inputs in ({"x": x[1:]}, {"x": x.float()}, {"x": x.cpu()}, {"x": x, "shift": shift}):
        with pytest.raises(ValueError, match=r"must be|takes"):
            run("staged", inputs, m=77, n=32)
