"""What NVRTC gets of an author's files: no host code, and knobs in the place of constants. Lines keep their numbers."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from tunegen.kernels.cuda_files.declarations import Declaration, declarations_of, directives_of

_FOR_THE_DEVICE = {"__global__", "__device__", "__constant__", "__shared__"}
_NEEDS_THE_HOST = re.compile(
    r"<<<|\b(?:(?:at|c10|torch|py) ::|pybind11|TORCH_LIBRARY|PYBIND11_|namespace (?:at|c10|torch) |cublas\w+_t"
    r"|cuda(?:Error_t|Event_t|Stream_t|DeviceProp|Malloc|Free|Memcpy|Memset|Launch(?:Kernel|Config))"
    r"|std :: (?:vector|string|o?f?stream|cout|cerr|chrono|mutex|map|unordered_map|mt19937|random_device|\w+_error)\b)"
)
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)")
_MARK = re.compile(r"//\s*tunegen:\s*(\w+).*")


@functools.lru_cache(maxsize=64)
def without_host_code(texts: tuple[str, ...], kernels: tuple[str, ...]) -> tuple[str, ...]:
    """Leaves out what only a host can run, and the functions that neither device code nor `kernels` lead to.

    A function without `__device__` stays if it is called, since a macro may hold the word.
    """
    split = [declarations_of(text) for text in texts]
    possible = [each for declarations in split for each in declarations if not _needs_the_host(each)]
    # A kernel's name leads nowhere, since the function that launches it often has the same.
    launched = {name for each in possible if "__global__" in each.head for name in each.function_names[-1:]}
    possible = [each for each in possible if _is_root(each) or launched.isdisjoint(each.function_names)]
    called = _words_reached(possible, texts, kernels) - launched

    def stays(each: Declaration) -> bool:
        return not _needs_the_host(each) and (_is_root(each) or not called.isdisjoint(each.function_names))

    return tuple(
        _blanked(text, [each for each in declarations if not stays(each)])
        for text, declarations in zip(texts, split, strict=True)
    )


def with_constants(text: str, values: Mapping[str, str]) -> str:
    """The file's own `#define NAME` gives way, and its `constexpr int NAME = ...` takes the value."""
    for name, value in values.items():
        own_define = rf"^[ \t]*#[ \t]*define[ \t]+{name}\b(?:\\\n|/\*.*?\*/|[^\n])*"
        text = re.sub(own_define, lambda found: _line_ends(found[0]), text, flags=re.MULTILINE | re.DOTALL)
        text = _constant(name).sub(r"\g<1>" + value.replace("\\", r"\\"), text)
    return text


def declares_constant(text: str, name: str) -> bool:
    return bool(_constant(name).search(text))


def with_marks(text: str, kernels: Collection[str], mark: Callable[[str], str]) -> str:
    """Each of `kernels` opens with the first mark, and a comment such as `// tunegen: load` becomes another."""
    for each in reversed(declarations_of(text)):
        if each.body and "__global__" in each.tokens and set(each.function_names) & set(kernels):
            body = _MARK.sub(lambda found: mark(found[1]) * (found[1] != "setup"), text[each.body : each.end])
            text = text[: each.body] + mark("setup") + body + text[each.end :]
    return text


def _constant(name: str) -> re.Pattern[str]:
    declared = rf"^[ \t]*(?:static |inline )*const(?:expr)?\b[^;(){{}}\n]*?\b{name}[ \t]*=[ \t]*"
    return re.compile(rf"({declared})(?:[^,;()\n]|\([^;\n]*\))+", re.MULTILINE)


def _is_for_the_device(declaration: Declaration) -> bool:
    """A host function may hold a device lambda, so only a function's head counts."""
    return not _FOR_THE_DEVICE.isdisjoint(declaration.head.split() if declaration.body else declaration.tokens)


def _needs_the_host(declaration: Declaration) -> bool:
    code = " ".join(token for token in declaration.tokens if not token.endswith('"'))
    return not _is_for_the_device(declaration) and bool(_NEEDS_THE_HOST.search(code))


def _is_root(declaration: Declaration) -> bool:
    return _is_for_the_device(declaration) or not declaration.function_names


def _words_reached(declarations: list[Declaration], texts: tuple[str, ...], kernels: tuple[str, ...]) -> set[str]:
    """From the kernels, types and variables, through the functions and macros that they name."""
    leads_to: dict[str, list[str]] = defaultdict(list)
    for each in declarations:
        for name in each.function_names:
            leads_to[name] += each.tokens
    for directive in (directive for text in texts for directive in directives_of(text)):
        keyword, *words = re.findall(r"\w+", directive[0]) or [""]
        if keyword == "define" and words:
            leads_to[words[0]] += words
    waiting = [*kernels, *(token for each in declarations if _is_root(each) for token in each.tokens)]
    reached = set()
    while waiting:
        reached.add(word := waiting.pop())
        waiting += leads_to.pop(word, [])
    return reached


def _blanked(text: str, declarations: list[Declaration]) -> str:
    """An #if stays, since its #endif may stand outside the declaration."""
    for each in reversed(declarations):
        inside, kept, position = text[each.start : each.end], "", 0
        for directive in directives_of(inside):
            if _CONDITIONAL.match(directive[0]):
                kept += _line_ends(inside[position : directive.start()]) + directive[0]
                position = directive.end()
        text = text[: each.start] + kept + _line_ends(inside[position:]) + text[each.end :]
    return text


def _line_ends(text: str) -> str:
    return "\n" * text.count("\n")
