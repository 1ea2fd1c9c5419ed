"""A first description and op for a `.cu` file. They hold what its prototype tells, and mark each guess."""

import json
import keyword
import os
import re
from pathlib import Path

from tunegen.errors import InvalidValue
from tunegen.kernels.cuda_files.prototypes import Parameter, Prototype, kernels_of
from tunegen.kernels.text import read_source
from tunegen.ops.op_file import NAME, RESERVED

_DTYPES = {  # the first pattern that a C++ type holds
    "bfloat16": "bfloat16|bf16",
    "float16": "half|fp16",
    "float8_e4m3fn": "e4m3",
    "float64": "double",
    "float32": "float",
    "uint8": "uint8|unsigned char|bool|void",
    "int8": "int8|char",
    "int16": "int16|short",
    "int64": "int64|long|size_t",
    "int32": "int|unsigned",
}
_GUESSED_VALUES = ["128", "32", "64", "256"]
_NUMBER = r"(?:0|[1-9]\d*)"


def first_description(name: str, class_name: str, folder: Path, source: Path, kernel: str | None) -> dict[str, str]:
    """The text of each file, by name."""
    text = read_source(source)
    prototype = _chosen(kernels_of(text), kernel, source)
    types = _types(prototype)
    parameters = [each._replace(type=types.get(each.type, each.type)) for each in prototype.parameters]
    tensors = [each for each in parameters if each.is_pointer]
    if not tensors:
        raise InvalidValue(f"{source}: {prototype.name} takes no pointer; a kernel's tensors must be its parameters")
    scalars = [each for each in parameters if not each.is_pointer and each.type in ("float", "double")]
    sizes = {each.name: _field_name(each.name) for each in parameters if each not in tensors and each not in scalars}
    fields = list(dict.fromkeys(sizes.values())) or ["n"]

    knobs, arguments = _template_knobs(prototype, types, fields)
    macros = re.findall(rf"(?m)^\s*#\s*define\s+([A-Z][A-Z0-9_]*)[ \t]+({_NUMBER})[ \t]*(?://.*)?$", text)
    defines = {macro: [value] for macro, value in macros if macro not in knobs and macro.lower() not in fields}
    knobs = knobs | defines or {"THREADS": _GUESSED_VALUES}
    threads = next((knob for knob in knobs if re.search("THREADS|BLOCK_SIZE|BLOCK_DIM", knob)), "128")

    entry = prototype.name + (f"<{', '.join(arguments)}>" if arguments else "")
    args = [sizes[each.name].upper() if each.name in sizes else each.name for each in parameters]
    lines = [
        f'op = "{name}"',
        f"source = {json.dumps(os.path.relpath(source.resolve(), folder.resolve()), ensure_ascii=False)}",
        "include = []  # more folders of headers, such as CUTLASS's",
        'flags = []  # such as "-DNDEBUG" or "--use_fast_math"',
        f"defines = {json.dumps(list(defines))}  # the knobs that are macros or constants in the file",
        f'require = []  # what a config must meet, such as "{fields[0].upper()} % {next(iter(knobs))} == 0"',
        "\n[knobs]  # EDIT: add values to try. The first is the default.",
        *(f"{knob} = {{ values = [{', '.join(values)}] }}" for knob, values in knobs.items()),
        "\n[launch]",
        f'kernel = "{entry}"',
        f"args = {json.dumps(args)}",
        f'grid = ["ceil_div({fields[0].upper()}, {threads})"]  # EDIT: a guess',
        f'threads = "{threads}"  # EDIT: a guess',
    ]
    return {"op.py": _op(name, class_name, fields, tensors, scalars), f"{name}.toml": "\n".join(lines) + "\n"}


def _op(name: str, class_name: str, fields: list[str], tensors: list[Parameter], scalars: list[Parameter]) -> str:
    written = [each for each in tensors if not each.is_const]
    outputs = written if 0 < len(written) < len(tensors) else tensors[-1:]
    shape = f"({', '.join(f'p.{field}' for field in fields)}{',' * (len(fields) == 1)})"
    declared_fields = ", ".join(f'"{field}": tunegen.Size()' for field in fields)
    declared_scalars = ", ".join(f'"{each.name}": tunegen.Scalar("{_dtype(each)}", default=1.0)' for each in scalars)
    output_names = ", ".join(f'"{each.name}"' for each in outputs)
    lines = [
        "import tunegen\n\n",
        f"class {class_name}(tunegen.Op):",
        f'    name = "{name}"',
        f"    fields = {{{declared_fields}}}",
        *[f"    scalars = {{{declared_scalars}}}"] * bool(scalars),
        "    reference = None  # so configs are compared with the default one; a method would check that one too",
        f"    {'outputs' if len(tensors) > 1 else 'in_place'} = ({output_names}{',' * (len(outputs) == 1)})\n",
        "    def tensors(self, p):",
        "        return {  # EDIT: the shapes are guesses",
        *(f'            "{each.name}": tunegen.Spec({shape}, "{_dtype(each)}"),' for each in tensors),
        "        }",
    ]
    return "\n".join(lines) + "\n"


def _chosen(kernels: list[Prototype], wanted: str | None, source: Path) -> Prototype:
    if not kernels:
        raise InvalidValue(f"{source} defines no __global__ function")
    matching = [each for each in kernels if wanted in (None, each.name, each.name.rpartition("::")[2])]
    if len({each.name for each in matching}) != 1:
        names = ", ".join(dict.fromkeys(each.name for each in kernels))
        raise InvalidValue(f"choose a kernel of {source} with --kernel: it has {names}")
    return matching[0]


def _types(prototype: Prototype) -> dict[str, str]:
    """A type for each of the template's parameters that is one."""
    types = {}
    for each in prototype.template_parameters:
        if each.type in ("typename", "class"):
            known = [value for value in _known_values(prototype, each, r"[\w:]+") if value != each.name]
            types[each.name] = known[0] if known else "float"
    return types


def _template_knobs(
    prototype: Prototype, types: dict[str, str], fields: list[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The values of a knob for each of the other parameters, and the template's arguments."""
    knobs, arguments = {}, []
    for each in prototype.template_parameters:
        arguments.append(argument := types.get(each.name) or _knob_name(each.name, fields))
        if each.type == "bool":
            knobs[argument] = _known_values(prototype, each, "true|false") or ["false", "true"]
        elif each.name not in types:
            knobs[argument] = _known_values(prototype, each, _NUMBER) or _GUESSED_VALUES
    return knobs, arguments


def _known_values(prototype: Prototype, parameter: Parameter, pattern: str) -> list[str]:
    """Its default, and what the file's own launches give it."""
    position = prototype.template_parameters.index(parameter)
    given = [arguments[position] for arguments in prototype.instantiations if position < len(arguments)]
    return [value for value in dict.fromkeys([parameter.default, *given]) if re.fullmatch(pattern, value)]


def _dtype(parameter: Parameter) -> str:
    return next((dtype for dtype, pattern in _DTYPES.items() if re.search(pattern, parameter.type)), "float32")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def _field_name(parameter: str) -> str:
    name = _snake_case(parameter)
    return name if NAME.fullmatch(name) and name not in RESERVED and not keyword.iskeyword(name) else f"size_{name}"


def _knob_name(parameter: str, fields: list[str]) -> str:
    name = _snake_case(parameter)
    return (f"knob_{name}" if name in fields else name).upper()
