"""A problem's inputs, its reference and its cold copies: made once, and shared by every candidate."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.kernels.driver import device_gpu
from tunegen.kernels.launch import ROWS
from tunegen.problems import Problem
from tunegen.runtime.serving import load
from tunegen.tuning.measuring import Failure, Status
from tunegen.tuning.measuring.checking import Expected, Guarded, check
from tunegen.tuning.measuring.timing import Call, copies
from tunegen.winners.defaults import default_config

Launches = Callable[..., object]
"""A `Launcher`: it takes `m`, the addresses of the problem's tensors, and its scalars."""

Inputs = Mapping[str, Any]
Results = dict[str, Expected]


class Workload:
    """Fresh random inputs for one problem. Its calls are valid for as long as it lives.

    Kernels never write to `inputs`: they get a copy of each in-place tensor.
    """

    def __init__(self, problem: Problem, device: int | torch.device) -> None:
        self.problem = problem
        self._device = torch.device("cuda", device) if isinstance(device, int) else device
        self._generator = torch.Generator(self._device)
        self._generator.seed()
        defaults = {name: scalar.default for name, scalar in problem.op.scalars.items()}
        given = defaults | problem.op.inputs(problem, self._generator)
        self.inputs = self._guarded({name: given[name] for name in (*problem.input_specs, *defaults)})
        self._outputs = {name: Guarded(spec, self._device) for name, spec in problem.output_specs.items()}
        for name in self._outputs.keys() & self.inputs.keys():
            self._outputs[name].tensor.copy_(self.inputs[name])
        self._synchronize()

    def check(self, launcher: Launches) -> None:
        """Raises `Failure`, with a status and a reason."""
        self._check(self.call(launcher), self._expected)

    def check_all(self, launcher: Launches) -> None:
        """As `check`, and then on the op's other inputs too."""
        self.check(launcher)
        for number, (inputs, expected) in enumerate(self._other_cases, 1):
            try:
                self._check(self._bind(launcher, inputs), expected)
            except Failure as failure:
                raise Failure(failure.status, f"with set {number} of the op's other inputs, {failure}") from None

    def prepare(self, timed: bool) -> None:
        """Do now what is slow the first time: the reference, and the cold copies or the other inputs."""
        _ = self._cold_copies if timed else self._other_cases

        def right(*arguments: object) -> None:
            for name, output in self._outputs.items():
                output.tensor.copy_(self._expected[0][name].values)

        for launcher in (right, lambda *arguments: None):  # between them, they load the kernels that a check uses
            with suppress(Failure):
                self.check(launcher)

    def call(self, launcher: Launches) -> Call:
        return self._bind(launcher, self.inputs)

    def calls(self, launcher: Launches) -> list[Call]:
        """One call for each cold copy."""
        return [self._bind(launcher, self.inputs, copy) for copy in self._cold_copies]

    @functools.cached_property
    def _expected(self) -> list[Results]:
        return self._expect(self.inputs)

    @functools.cached_property
    def _other_cases(self) -> list[tuple[Inputs, list[Results]]]:
        changes = self.problem.op.other_inputs(self.problem, self.inputs, self._generator)
        every = [self.inputs | self._guarded(change) for change in changes]
        self._synchronize()
        return [(inputs, self._expect(inputs)) for inputs in every]

    @functools.cached_property
    def _cold_copies(self) -> list[dict[str, Any]]:
        problem = self.problem
        made = problem.op.cold_copies(problem, self.inputs, copies(problem.cold_bytes), self._generator)
        for name, spec in problem.input_specs.items():
            for tensor in (copy[name] for copy in made if name in copy):
                fits = (tensor.shape, tensor.dtype) == (tuple(spec.shape), getattr(torch, spec.dtype))
                if not fits or not tensor.is_contiguous() or tensor.device != self._device:
                    raise InvalidValue(f"a cold copy of {name} must be a contiguous {spec} on {self._device}")
        self._synchronize()
        return made

    def _guarded(self, inputs: Inputs) -> dict[str, Any]:
        specs, scalars = self.problem.input_specs, self.problem.op.scalars
        return {
            name: scalars[name].read(name, value)
            if name in scalars
            else Guarded(specs[name], self._device).tensor.copy_(value)
            for name, value in inputs.items()
        }

    def _check(self, run: Call, expected: list[Results]) -> None:
        """The outputs must be, as a whole, one of the expected results."""
        try:
            check(run, self._outputs, expected[0], self.problem.op.repeatable)
        except Failure as failure:
            if failure.status != Status.WRONG or len(expected) == 1:
                raise
            try:
                self._check(run, expected[1:])
            except Failure as other:
                raise Failure(other.status, f"{failure}; and as {self.problem.stand_in}, {other}") from None

    def _expect(self, inputs: Inputs) -> list[Results]:
        return [self._results_of(problem, inputs) for problem in (self.problem, self.problem.stand_in) if problem]

    def _results_of(self, problem: Problem, inputs: Inputs) -> Results:
        op = problem.op
        reference = op.reference(problem, inputs) if op.has_reference else self._by_default_config(inputs)
        values, tolerances = map(problem.by_output, (reference, op.tolerance(problem, inputs, reference)))
        expected = {}
        for name, output in self._outputs.items():
            wide = torch.float32 if output.tensor.itemsize <= 2 else torch.float64
            tolerance = torch.as_tensor(tolerances[name], device=self._device).to(wide)
            value = values[name].reshape(output.tensor.shape).to(wide).contiguous()
            expected[name] = Expected(value, tolerance, inputs.get(name))
        return expected

    def _by_default_config(self, inputs: Inputs) -> Tensor | dict[str, Tensor]:
        """What stands in for a missing reference."""
        for name, output in self._outputs.items():
            output.bytes.zero_()
            if name in inputs:
                output.tensor.copy_(inputs[name])
        self._bind(default_launcher(self.problem, self._device.index), inputs)()
        results = {name: output.tensor.to(torch.float64, copy=True) for name, output in self._outputs.items()}
        return results if len(results) > 1 else results[self.problem.output_name]

    def _bind(self, launcher: Launches, inputs: Inputs, cold_copy: Inputs | None = None) -> Call:
        values = {**inputs, **{name: output.tensor for name, output in self._outputs.items()}, **(cold_copy or {})}
        addresses = [values[name].data_ptr() for name in self.problem.tensors]
        scalars = [values[name] for name in self.problem.op.scalars]
        return functools.partial(launcher, self.problem.fields.get(ROWS, 1), *addresses, *scalars)

    def _synchronize(self) -> None:
        """A kernel with dependent launch reads its weights without waiting for whatever wrote them."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def default_launcher(problem: Problem, device: int) -> Launches:
    gpu = device_gpu(device)
    family, config = default_config(problem, gpu)
    return load(family.render(problem, gpu, config), problem, device)
