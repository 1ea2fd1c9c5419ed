"""A call of any op by name: straight to its kernel when eager, and through a torch op when traced."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunegen.errors import InvalidValue
from tunegen.ops import get_op
from tunegen.problems import Op
from tunegen.runtime.binding import Outputs, describe
from tunegen.runtime.serving import compute, pose

_PLAIN = (Tensor, torch.nn.Parameter)


def run(op: str, inputs: Mapping[str, Any], /, **fields: Any) -> Any:
    """Compute any op, a user's own included: `run("rmsnorm", {"x": x, "gain": gain}, m=8, n=4096)`.

    `inputs` holds the op's scalars too. The result is the tensor that it writes or, for several, a dict of them.
    It works under torch.compile and in CUDA graphs.
    """
    return call(op, inputs, None, **fields)


def call(op: str, inputs: Mapping[str, Any], out: Outputs | None = None, /, **fields: Any) -> Any:
    """As `run`, into `out` if that is given."""
    if not isinstance(inputs, Mapping):
        raise InvalidValue(f"give the inputs as a dict of tensors by name, not {describe(inputs)}")
    if is_dynamo_compiling() or any(type(each) not in _PLAIN and isinstance(each, Tensor) for each in inputs.values()):
        return _traced(get_op(op), inputs, out, fields)
    return compute(op, inputs, out, fields)


def _traced(op: Op, inputs: Mapping[str, Any], out: Outputs | None, fields: Mapping[str, Any]) -> Outputs:
    """Dynamo follows this, so it asks nothing about the problem: the torch ops do."""
    given = {name: value for name, value in fields.items() if value is not None}
    in_place = {name: inputs[name] for name in op.in_place if name in inputs}
    read = {name: each.detach() for name, each in inputs.items() if isinstance(each, Tensor) and name not in in_place}
    numbers = {name: each for name, each in inputs.items() if not isinstance(each, Tensor)}
    if strays := [name for name in numbers if name not in op.scalars]:
        raise InvalidValue(f"{strays[0]} is no scalar of {op.name}, so it must be a tensor")
    numbers |= {name: each for name, each in given.items() if isinstance(each, (int, torch.SymInt))}
    words = {name: str(each) for name, each in given.items() if name not in numbers}

    def arguments(tensors: Mapping[str, Tensor]) -> tuple[Any, ...]:
        names = [*tensors, *numbers, *words]
        return op.name, names, list(tensors.values()), list(numbers.values()), list(words.values())

    if not in_place:
        results = torch.ops.tunegen.run(*arguments(read))
    else:
        like = next(iter(in_place.values()))
        results = torch.ops.tunegen.new_outputs(*arguments({"like": like})) if op.outputs else []
    names = op.outputs if len(results) == len(op.outputs) else ["the only output"] * len(results)
    outputs = {name: each for name, each in zip(names, results, strict=True) if each is not None} | in_place
    if in_place:
        torch.ops.tunegen.run_(*arguments(read), list(outputs), list(outputs.values()))
    if out is not None:
        for name, target in (out if isinstance(out, Mapping) else {next(iter(outputs)): out}).items():
            outputs[name] = target.copy_(outputs[name])
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _by_name(op: Op, names: Sequence[str], *values: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the fields of a torch op's call."""
    inputs: dict[str, Any] = {}
    fields: dict[str, Any] = {}
    for name, value in zip(names, (each for some in values for each in some), strict=True):
        (inputs if isinstance(value, Tensor) or name in op.scalars else fields)[name] = value
    return inputs, fields


def _listed(op: Op, made: Mapping[str, Tensor]) -> list[Tensor | None]:
    """An item for each of the op's `outputs`, so that a graph finds them without knowing the problem."""
    return [made.get(name) for name in op.outputs]


def _run(name: str, names: Sequence[str], *values: Sequence[Any]) -> list[Tensor | None]:
    op = get_op(name)
    inputs, fields = _by_name(op, names, *values)
    outputs = compute(name, inputs, None, fields)
    return _listed(op, outputs) if isinstance(outputs, dict) else [outputs]


def _new_outputs(
    name: str, names: Sequence[str], tensors: Sequence[Tensor], *others: Sequence[Any]
) -> list[Tensor | None]:
    op = get_op(name)
    specs = pose(op, _by_name(op, names, tensors, *others)[1]).output_specs
    made = {
        name: tensors[0].new_empty(shape, dtype=getattr(torch, dtype))
        for name, (shape, dtype) in specs.items()
        if name not in op.in_place
    }
    return _listed(op, made) if len(specs) > 1 else list(made.values())


def _run_in_place(name: str, names: Sequence[str], *values: Any) -> None:
    *given, written_names, written = values
    op, out = get_op(name), dict(zip(written_names, written, strict=True))
    inputs, fields = _by_name(op, names, *given)
    compute(name, inputs | {each: out.pop(each) for each in op.in_place if each in out}, out, fields)


# The problem is posed inside these ops, so a compiled graph holds no choice of kernel.
# torch cannot functionalize an op that both writes to its arguments and returns a list, hence three.
_CALL = "str op, str[] names, Tensor[] tensors, Scalar[] numbers, str[] words"
_library = torch.library.Library("tunegen", "FRAGMENT")
for _schema, _real, _fake in (
    (f"run({_CALL}) -> Tensor?[]", _run, _new_outputs),
    (f"new_outputs({_CALL}) -> Tensor?[]", _new_outputs, _new_outputs),
    (f"run_({_CALL}, str[] written_names, Tensor(a!)[] written) -> ()", _run_in_place, lambda *arguments: None),
):
    _name = _library.define(_schema)
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tunegen::{_name}", _fake, lib=_library)
