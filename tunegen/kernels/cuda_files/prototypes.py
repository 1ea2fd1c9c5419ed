"""The kernels of a CUDA file, as far as a first description needs to know them."""

import re
from typing import NamedTuple

from tunegen.kernels.cuda_files.declarations import Declaration, declarations_of, tokens_of

_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__", "std", "::"}


class Parameter(NamedTuple):
    name: str
    type: str  # without qualifiers and stars
    is_pointer: bool
    is_const: bool
    default: str


class Prototype(NamedTuple):
    name: str  # with its namespaces
    template_parameters: list[Parameter]
    parameters: list[Parameter]
    instantiations: list[list[str]]  # the template arguments that the file gives it, wherever it names it


def kernels_of(text: str) -> list[Prototype]:
    tokens = tokens_of(text)
    found = [each for each in declarations_of(text) if each.body and "__global__" in each.head and each.function_names]
    return [_prototype(each, tokens) for each in found]


def _prototype(declaration: Declaration, file_tokens: list[str]) -> Prototype:
    name, tokens = declaration.function_names[-1], declaration.tokens
    template = _items(tokens, 1) if tokens[0] == "template" else []
    parameters = [item for item in _items(tokens, tokens.index(name) + 1) if item != ["void"]]
    uses = [at + 1 for at, token in enumerate(file_tokens[:-1]) if token == name and file_tokens[at + 1] == "<"]
    return Prototype(
        "::".join([*declaration.namespaces, name]),
        [_parameter(item, position) for position, item in enumerate(template)],
        [_parameter(item, position) for position, item in enumerate(parameters)],
        [["".join(item) for item in _items(file_tokens, at)] for at in uses],
    )


def _items(tokens: list[str], opening: int) -> list[list[str]]:
    """What stands between the commas of the brackets that open there."""
    items: list[list[str]] = [[]]
    depth = 0
    for token in tokens[opening + 1 :]:
        depth += (token in ("(", "<", "[")) - (token in (")", ">", "]"))
        if depth < 0:
            break
        if token == "," and depth == 0:
            items.append([])
        else:
            items[-1].append(token)
    return [item for item in items if item]


def _parameter(tokens: list[str], position: int) -> Parameter:
    declared, _, default = " ".join(tokens).partition(" = ")
    words = [word for word in re.findall(r"\w+", declared.partition("[")[0]) if word not in _QUALIFIERS]
    *type_words, name = words if len(words) > 1 else [*words, f"unnamed{position}"]
    pointee = declared.partition("*")[0].split()
    is_pointer = "*" in tokens or "[" in tokens
    return Parameter(name, " ".join(type_words), is_pointer, "const" in pointee, default.replace(" ", ""))
