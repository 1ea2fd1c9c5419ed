"""The check, on the CPU: these kernels are Python functions that write through the addresses they are given."""

import ctypes
import itertools
from typing import ClassVar

import pytest
import torch
from support.fake_cuda import tensor_at

from tunegen.errors import InvalidValue
from tunegen.ops import get_op
from tunegen.problems import Op, Scalar, Size, Spec
from tunegen.tuning.measuring import Failure
from tunegen.tuning.measuring import workload as workloads
from tunegen.tuning.measuring.workload import Workload

CPU = torch.device("cpu")


class Copy(Op):
    name, fields = "copy", {"n": Size()}

    def tensors(self, p):
        return {"x": Spec((p.n,), "int32"), "y": Spec((p.n,), "int32")}

    def reference(self, p, inputs):
        return inputs["x"].long()


@pytest.fixture(scope="module")
def workload():
    return Workload(get_op("w4a16").problem(m=5, n=512, k=256), CPU)


def kernel(workload, spoil=lambda y: y, offset=0):
    right = workload.problem.op.reference(workload.problem, workload.inputs)

    def launch(m, *addresses):
        assert not any(address % 16 for address in addresses)
        y = spoil(right.clone()).to(getattr(torch, workload.problem.output.dtype))
        ctypes.memmove(addresses[-1] + offset, y.data_ptr(), y.nbytes)

    return launch


def status(workload, launcher):
    try:
        return workload.check(launcher)
    except Failure as failure:
        return failure.status


def changing(index, change):
    def spoil(y):
        y[index] = change(y[index])
        return y

    return spoil


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"spoil": lambda y: y[:0]}, "unwritten"),
        ({"spoil": lambda y: y.flatten()[:-1]}, "unwritten"),
        ({"spoil": lambda y: torch.cat([y.flatten(), y[0, :1]])}, "out_of_bounds"),
        ({"offset": -2}, "out_of_bounds"),
        ({"spoil": changing(-1, lambda row: row * 1.01)}, "wrong"),
        ({"spoil": changing((-1, -1), lambda value: value + 1)}, "wrong"),
        ({"spoil": changing((2, 3), lambda value: torch.nan)}, "wrong"),
    ],
)
def test_a_fault_is_named_even_after_a_correct_kernel(workload, options, expected):
    workload.check(kernel(workload))
    assert status(workload, kernel(workload, **options)) == expected


def test_results_within_the_tolerance_must_still_repeat(workload):
    factors = itertools.cycle([1, 1.001])
    assert status(workload, kernel(workload, lambda y: y * next(factors))) == "unrepeatable"


def test_integers_are_exact_and_poison_is_no_excuse():
    workload = Workload(Copy().problem(n=100), CPU)
    workload.inputs["x"][-2:] = torch.tensor([2**30, -1])  # the last is what poison reads as
    assert status(workload, kernel(workload)) is None
    assert status(workload, kernel(workload, changing(-2, lambda value: value + 1))) == "wrong"
    assert status(workload, kernel(workload, lambda y: y[:-1])) == "unwritten"


def test_each_workload_has_fresh_inputs(workload):
    assert not torch.equal(Workload(workload.problem, CPU).inputs["codes"], workload.inputs["codes"])


class Scale(Op):
    """x *= factor, and y is what x was."""

    name, fields = "scale", {"n": Size()}
    outputs, in_place = ("y",), ("x",)
    scalars: ClassVar = {"factor": Scalar("float32", default=2)}

    def tensors(self, p):
        return dict.fromkeys(["y", "x"], Spec((p.n,), "float32"))

    def reference(self, p, inputs):
        return {"x": inputs["x"].double() * inputs["factor"], "y": inputs["x"].double()}

    def other_inputs(self, p, inputs, generator):
        yield {"factor": -1}


def scaling(spoil=lambda x, y, factor: factor):
    def launch(m, x, y, factor):
        x, y = (tensor_at(address, torch.float32, 101) for address in (x, y))
        y[:100] = x[:100]
        x[:100] *= spoil(x, y, factor)

    return launch


def add_to(which, index):
    def spoil(x, y, factor):
        {"x": x, "y": y}[which][index].nan_to_num_().add_(1)
        return factor

    return spoil


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda x, y, factor: 1, "in x, it got .* wrong"),
        (lambda x, y, factor: 2, "in x, it got .* wrong"),
        (add_to("y", 7), r"in y, .*\[7\] is"),
        (add_to("x", 100), "in x, it wrote outside"),
        (add_to("y", 100), "in y, it wrote outside"),
        (lambda x, y, factor: abs(factor), "set 1 of the op's other inputs, in x"),
    ],
)
def test_every_output_scalar_and_set_of_inputs_is_checked(spoil, named):
    workload = Workload(Scale().problem(n=100), CPU)
    with pytest.raises(Failure, match=named):
        workload.check_all(scaling(spoil))
    workload.check_all(scaling())


def test_timing_spoils_no_input_and_takes_the_ops_own_copies(monkeypatch):
    monkeypatch.setattr(workloads, "copies", lambda nbytes: 3)
    workload = Workload(Scale().problem(n=100), CPU)
    workload.prepare(timed=True)
    before, calls = workload.inputs["x"].clone(), workload.calls(scaling())
    for call in [*calls, workload.call(scaling())]:
        call()
    assert len({call.args[1] for call in calls}) == 3
    assert torch.equal(workload.inputs["x"], before)

    monkeypatch.setattr(Scale, "cold_copies", lambda *arguments: [{"factor": 5}, {"factor": 6}])
    assert [call.args[-1] for call in Workload(workload.problem, CPU).calls(print)] == [5, 6]
    monkeypatch.setattr(Scale, "cold_copies", lambda *arguments: [{"x": torch.ones(99)}])
    with pytest.raises(InvalidValue, match="cold copy of x"):
        Workload(workload.problem, CPU).calls(print)


def test_an_op_that_waives_equal_bits_must_still_be_right_twice(monkeypatch):
    monkeypatch.setattr(Scale, "repeatable", False)
    workload = Workload(Scale().problem(n=100), CPU)
    drifts = iter([1, 1 + 1e-6, 1, 1.1])
    drifting = scaling(lambda x, y, factor: factor * next(drifts))
    assert [status(workload, drifting) for _ in range(2)] == [None, "wrong"]


def test_without_a_reference_a_kernel_is_compared_with_the_default_config(monkeypatch):
    monkeypatch.setattr(Scale, "reference", None)
    cubing = scaling(lambda x, y, factor: factor**3)
    monkeypatch.setattr(workloads, "default_launcher", lambda problem, device: cubing)
    workload = Workload(Scale().problem(n=100), CPU)
    assert [status(workload, each) for each in (cubing, scaling())] == [None, "wrong"]
