"""Several outputs, in-place tensors and scalars, on their way to a launch by `run` and by an exported module."""

import runpy
import shutil

import pytest
import torch
from support.authors import OTHER_GPU, WIDE, loaded
from support.fake_cuda import STREAM, fake_cuda, tensor_at
from support.gpu import views

import tunegen
from tunegen.kernels.driver import device_gpu
from tunegen.ops import families, get_op
from tunegen.runtime.serving import load, served
from tunegen.tuning.measuring import Failure
from tunegen.tuning.measuring.workload import Workload


def wide_kernel(x, factor, totals, step, places, start, visits, m, count, n, shift):
    assert not any(address % 16 for address in (x, totals, places, visits))
    x, visits = tensor_at(x, torch.float32, count).view(m, n), tensor_at(visits, torch.int32, m + 1)
    tensor_at(places, torch.int64, m + 1).copy_(start + step * (torch.arange(m + 1) + visits))
    tensor_at(totals, torch.float32, m).add_(x.abs().sum(1))
    x.mul_(factor).add_(shift)


@pytest.fixture
def fake():
    with loaded(WIDE), fake_cuda(OTHER_GPU) as fake:
        fake.signatures["wide"], fake.kernels["wide"] = "QfQiQqQiqif", wide_kernel
        yield fake


@pytest.fixture(
    params=[
        "reference",
        "launch",
        "export",
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("gpu export", marks=pytest.mark.gpu),
    ]
)
def run(request, tmp_path):
    """Each way to compute `wide`. New tensors are on its device."""
    on_gpu = "gpu" in request.param
    if request.param in ("launch", "export"):
        request.getfixturevalue("fake")
    with loaded(WIDE), torch.device("cuda" if on_gpu else "cpu"):
        if "export" in request.param:
            problems = [{"m": 4, "n": 6}, {"m": 64, "n": 6}]
            tunegen.export(tmp_path / "kernels.py", op="wide", problems=problems, gpu=None if on_gpu else "sm_86")
            yield runpy.run_path(str(tmp_path / "kernels.py"))["run"]
        else:
            yield tunegen.run


@pytest.mark.parametrize("m", [3, 100])
def test_every_output_is_written_and_an_in_place_view_keeps_its_memory(run, m):
    before = torch.arange(6.0 * m).view(m, 6)
    for x in (before.clone(), *views(before)):
        results = run("wide", {"factor": 2, "x": x, "step": 5}, m=m, n=6)
        assert list(results) == ["totals", "places", "x"]
        assert results["x"] is x and torch.equal(x, 2 * before + 0.5)
        assert torch.equal(results["totals"], before.sum(1))
        assert results["places"].tolist() == [2**40 + 5 * row for row in range(m + 1)]


def test_autograd_learns_that_an_in_place_tensor_has_changed(run):
    x, weight = torch.ones(3, 6), torch.ones(3, 6, requires_grad=True)
    loss = (x * weight).sum()
    run("wide", {"x": x, "factor": 2.0}, m=3, n=6)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("scalars", "named"),
    [
        ({}, "factor must be a number that float32 can hold, not None"),
        ({"factor": "2"}, "factor .* not '2'"),
        ({"factor": 1e39}, "float32 can hold"),
        ({"factor": torch.ones(())}, "not a tensor"),
        ({"factor": 1, "step": 2**31}, "step .* int32 can hold"),
        ({"factor": 1, "step": 1.5}, "step .* not 1.5"),
        ({"factor": 1, "stride": 1}, "takes x, factor, step, start, not x, factor, stride"),
    ],
)
def test_a_bad_scalar_is_named_and_nothing_is_launched(fake, scalars, named):
    with pytest.raises(tunegen.TunegenError, match=named):
        tunegen.run("wide", {"x": torch.ones(3, 6), **scalars}, m=3, n=6)
    assert not fake.events


def test_the_launch_follows_m(fake):
    totals = tunegen.run("wide", {"x": torch.ones(100, 6), "factor": 1}, m=100, n=6)["totals"]
    clear_visits, clear_totals, launch = fake.events
    assert clear_visits == {"set": launch["args"][6], "to": 0, "bytes": 404, "stream": STREAM}
    assert clear_totals == {"set": totals.data_ptr(), "to": 0, "bytes": 400, "stream": STREAM}
    assert (launch["grid"], launch["block"], launch["stream"]) == ([9, 1, 1], [16, 4, 2], STREAM)


def test_an_exported_module_writes_to_the_outputs_that_it_is_given(fake, tmp_path):
    tunegen.export(tmp_path / "kernels.py", op="wide", problems=[{"m": 4, "n": 6}], gpu="sm_86")
    run, inputs = runpy.run_path(str(tmp_path / "kernels.py"))["run"], {"x": torch.ones(3, 6), "factor": 0}
    totals = torch.full((3,), 9.0)
    assert run("wide", inputs, out={"totals": totals}, m=3, n=6)["totals"] is totals
    assert totals.tolist() == [6] * 3
    for out in (totals, {"x": inputs["x"]}):
        with pytest.raises(ValueError, match=r"out must be a dict .* totals, places"):
            run("wide", inputs, out=out, m=3, n=6)


def test_no_rows_are_refused_if_something_would_be_left_unwritten(run):
    with pytest.raises(ValueError, match=r"m must be|no wide kernel"):
        run("wide", {"x": torch.ones(0, 6), "factor": 1}, m=0, n=6)


@pytest.mark.gpu
def test_the_tuner_checks_them_by_a_reference_or_by_the_default_config(tmp_path):
    with loaded(WIDE):
        problem = get_op("wide").problem(m=50, n=100)
        Workload(problem, 0).check(served(problem, 0))
    folder = shutil.copytree(WIDE, tmp_path / "wide")
    (folder / "op.py").write_text((WIDE / "op.py").read_text() + "\n    reference = None\n")
    template = (WIDE / "wide.cu.j2").read_text()
    (folder / "wide.cu.j2").write_text(template.replace("+ shift", "+ shift * {{ ROWS }}"))
    with loaded(folder):
        problem = get_op("wide").problem(m=50, n=100)
        other = families()["wide"].render(problem, device_gpu(0), {"ROWS": 2})
        with pytest.raises(Failure, match=r"in x, .* wrong"):
            Workload(problem, 0).check(load(other, problem, 0))
        assert tunegen.tune("wide", m=50, n=100).config == {"ROWS": 4}
