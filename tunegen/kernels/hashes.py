"""What tells whether a kernel is still the one that was measured: a hash of its source, and one of its binary.

Stored rows hold these, so the same kernel must hash alike in every release. A field that is added to a launch needs a
default, and then changes no hash until a template sets it.
"""

import dataclasses
import functools
import hashlib
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tunegen.files import cache_path
from tunegen.kernels.launch import Launch

# Comments and #line directives match outside the group, so `findall` gives them as empty strings.
_TOKEN = re.compile(r'(?://|#line )[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|\w+|\S)', re.DOTALL)
# The first release hashed these even at their defaults, and its rows are still to be recognised.
_ALWAYS_SPELLED = {
    "PerRows": ("per", "times", "most"),
    "TensorMap": ("swizzle",),
    "Pass": ("shared_bytes", "cluster", "dependent"),
    "Launch": ("temporaries",),
}

_CODE_AND_CONSTANTS = re.compile(rb"\.text\.|\.nv\.constant[0-3]\b")  # bank 4 only holds the addresses of globals
_NAMING_A_SYMBOL = (0x0A, 0x0F)  # the attributes EIATTR_PARAM_CBANK and EIATTR_EXTERNS
_SIZED_ATTRIBUTE = 4
_LARGEST_SCALAR = 8


def code_hash(source: str, launch: Launch) -> str:
    """Changes with the code or the launch, but not with comments, spacing or trace marks."""
    return _with_launch(_hash_of_tokens(source), _spelled(launch))


def cached_source(wanted_hash: str, launch: Launch) -> str | None:
    """The source in the kernel cache that has this `code_hash` with this launch, if there is one."""
    spelled = _spelled(launch)
    with suppress(OSError, UnicodeError):  # a cache that cannot be read holds nothing
        for path in cache_path().glob("*/kernel.cu"):
            if _with_launch(_hash_of_file(path), spelled) == wanted_hash:
                return path.read_bytes().decode()
    return None


def binary_hash(cubin: bytes, launch: Launch, nvrtc: str) -> str:
    """Changes with what executes, but not with names or unused code. It begins with its compiler's version."""
    parts = repr(sorted(_executed_parts(cubin))) + _spelled(launch)
    return f"{nvrtc}:{hashlib.sha256(parts.encode()).hexdigest()[:16]}"


def compiler_of(binary_hash: str) -> str:
    return binary_hash.partition(":")[0]


def _hash_of_tokens(source: str) -> Any:
    return hashlib.sha256(" ".join(token for token in _TOKEN.findall(source) if token).encode())


@functools.cache  # a file of the cache is named after its content
def _hash_of_file(path: Path) -> Any:
    return _hash_of_tokens(path.read_bytes().decode(errors="replace"))


def _with_launch(begun: Any, spelled_launch: str) -> str:
    whole = begun.copy()
    whole.update(f" {spelled_launch}".encode())
    return whole.hexdigest()[:16]


def _spelled(value: Any) -> str:
    """Like `repr`, without the fields that are at their defaults."""
    if dataclasses.is_dataclass(value):
        kind = type(value).__name__
        fields = [
            f"{field.name}={_spelled(getattr(value, field.name))}"
            for field in dataclasses.fields(value)
            if field.name in _ALWAYS_SPELLED.get(kind, ()) or getattr(value, field.name) != _default_of(field)
        ]
        return f"{kind}({', '.join(fields)})"
    if type(value) is tuple:
        return f"({', '.join(map(_spelled, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_spelled(each)}" for name, each in value.items()) + "}"
    return repr(value)


def _default_of(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


class _Section(NamedTuple):
    name: bytes
    size: int  # shared memory has a size and no content
    content: bytes


def _executed_parts(cubin: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Instructions, constants, tables, and what each kernel asks of the GPU, such as registers and shared memory."""
    sections = _sections(cubin)
    for name, size, content in sections:
        if _CODE_AND_CONSTANTS.match(name):
            yield name, content
        elif name.startswith(b".nv.shared."):
            yield name, b"%d" % size
        elif name == b".nv.info":  # each value here follows its function's place in the symbol table
            yield from ((name, record[:4] + record[8:]) for record in _attributes(content))
        elif name.startswith(b".nv.info."):
            yield from ((name, record) for record in _attributes(content) if record[1] not in _NAMING_A_SYMBOL)
        elif name == b".symtab":
            yield from ((b"table", table) for table in _global_tables(content, sections))


def _global_tables(symbols: bytes, sections: list[_Section]) -> Iterator[bytes]:
    """Scalars are left out: NVRTC emits every `constexpr` as a global, though the code has its value already."""
    for index, start, size in struct.iter_unpack("<6xHQQ", symbols):
        if size > _LARGEST_SCALAR and index < len(sections) and sections[index].name == b".nv.global.init":
            yield sections[index].content[start : start + size]


def _sections(elf: bytes) -> list[_Section]:
    table, header_bytes, count, names_index = struct.unpack_from("<40xQ10xHHH", elf)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * header_bytes) for index in range(count)]
    _, names, _ = headers[names_index]
    return [
        _Section(elf[names + name : elf.index(b"\0", names + name)], size, elf[start : start + size])
        for name, start, size in headers
    ]


def _attributes(info: bytes) -> Iterator[bytes]:
    """A record is a format, an attribute, and two bytes that hold its value or the length of the value after them."""
    while info:
        form, length = struct.unpack_from("<BxH", info)
        end = 4 + (length if form == _SIZED_ATTRIBUTE else 0)
        yield info[:end]
        info = info[end:]
