"""A bundle as one Python module that needs only torch and cuda-python."""

import base64
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from tunegen.exports.bundle import Bundle, Device, Entry
from tunegen.kernels.launch import Extent
from tunegen.kernels.templating import extent_of
from tunegen.problems import Problem

_OPENING = '''"""Tuned CUDA kernels, exported by tunegen and compiled by NVRTC {nvrtc}. Do not edit.

Call `run(op, inputs, out=None, **fields)`. ENTRIES, near the end, lists the problems and GPUs that are covered.
"""

'''
_FILES = (  # each imports from tunegen only what those before it define
    "errors.py",
    "problems/scalars.py",
    "kernels/launch.py",
    "kernels/context.py",
    "runtime/launcher.py",
    "runtime/binding.py",
    "exports/standalone.py",
)


def module(bundle: Bundle) -> str:
    entries = "".join(_entry(entry, bundle.devices[device], cubin) for entry, device, cubin in bundle.entries)
    cubins = "".join(f'    "{base64.b64encode(zlib.compress(cubin, 9)).decode()}",\n' for cubin in bundle.cubins)
    code = "\n\n".join((Path(__file__).parents[1] / file).read_text(encoding="utf-8") for file in _FILES)
    code = re.sub(r"(?m)^from tunegen\b.*\n", "", code)
    return f"{_OPENING.format(nvrtc=bundle.nvrtc)}{code}\n\nENTRIES += [\n{entries}]\n\nCUBINS += [\n{cubins}]\n"


def _entry(entry: Entry, device: Device, cubin: int) -> str:
    fields = {
        "op": entry.problem.op.name,
        "gpu": tuple(device),
        "rows": entry.rows,
        "allows_no_rows": entry.problem.allows_no_rows,
        "values": entry.values,
        "implied": entry.implied,
        "inputs": _tensors(entry.problem, entry.problem.input_specs),
        "outputs": _tensors(entry.problem, entry.problem.output_specs),
        "scalars": dict(entry.problem.op.scalars),
        "description": entry.description,
        "cubin": cubin,
        "launch": entry.kernel.launch,
    }
    return (
        "    ExportedKernel(\n" + "".join(f"        {name}={value!a},\n" for name, value in fields.items()) + "    ),\n"
    )


def _tensors(problem: Problem, names: Iterable[str]) -> dict[str, tuple[tuple[Extent, ...], str]]:
    """Shapes as functions of `m`, and types."""

    def size(name: str, axis: int) -> Extent:
        return extent_of(problem, f"for a Python export, each size of {name}", lambda p: p.tensors[name].shape[axis])

    specs = {name: problem.tensors[name] for name in names}
    return {name: (tuple(size(name, i) for i in range(len(shape))), dtype) for name, (shape, dtype) in specs.items()}
