"""The headers that a kernel includes: the author's, CUDA's, and stand-ins for the host's, which NVRTC cannot read."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tunegen.files import read_text

PRELUDE = "tunegen_prelude.cuh"
MOST_HEADER_BYTES = 2**24

# A macro's value counts too, since `#include MACRO` may name it.
_NAMED_FILE = re.compile(r'#[ \t]*(?:include|define[ \t]+\w+(?=.*\.(?:h|cu|in)))[ \t]*("[^"\n]+"|<[^>\n]+>)')
_INCLUDE = re.compile(r'(#[ \t]*include[ \t]*)("[^"\n]+"|<[^>\n]+>)')

# The standard headers that the prelude covers, and those that libcu++ has for the device.
_IN_PRELUDE = ("algorithm", "cassert", "cfloat", "cinttypes", "cstddef", "cstdint", "cstdio", "cstdlib", "cstring")
_IN_LIBCUDACXX = (
    *("array", "bit", "bitset", "climits", "cmath", "complex", "concepts", "functional", "initializer_list"),
    *("iterator", "limits", "numbers", "numeric", "optional", "ratio", "span", "tuple", "type_traits", "utility"),
)
_FOR_THE_HOST = re.compile(
    r"(torch|ATen|c10|pybind11|nanobind|sys|nvtx3)/.*|thrust/(host|device)_vector\.h|(cublas|cudnn|cuda_profiler)\w*\.h"
    r"|(Python|unistd|time|getopt)\.h|atomic|chrono|ctime|deque|exception|filesystem|fstream|iomanip|iostream|list|map"
    r"|memory|mutex|ostream|random|set|sstream|stdexcept|string|string_view|thread|unordered_map|unordered_set|vector"
)
# Under nvcc, a file often gets these names of `std` from a host header that it includes for another reason.
_DECLARED_IN = {
    "array": r"array",
    "cmath": r"is(nan|inf|finite)|(exp|log)(2|10)|expm1|log1p|round|trunc|fma",
    "limits": r"numeric_limits",
    "type_traits": r"is_\w+|conditional\w*|enable_if\w*|decay\w*|remove_\w+|integral_constant",
    "utility": r"pair|make_pair|swap|move|forward",
}


class Header(NamedTuple):
    text: str
    links: Mapping[str, str | None]  # for each name that it includes, with its brackets: the path, if it was found


@dataclass(frozen=True)
class Included:
    """The author's headers as they were read, by path. The compiler gets these very texts."""

    digest: str = ""
    links: Mapping[str, str | None] = field(default_factory=dict, compare=False)  # the source's own
    headers: Mapping[str, Header] = field(default_factory=dict, compare=False, repr=False)

    def with_texts(self, texts: Mapping[str, str]) -> "Included":
        headers = {path: Header(texts.get(path, text), links) for path, (text, links) in self.headers.items()}
        return _included(self.links, headers)


def find_included(source: str, folders: Sequence[Path]) -> Included:
    """Follow each #include, even under an #if that may be false: a file too many only costs a needless compile."""

    @functools.cache
    def find(name: str, beside: Path) -> str | None:
        searched = (beside, *folders) if name.startswith(('"', "</")) else folders
        places = (folder / name[1:-1] for folder in searched)
        return next(map(os.path.realpath, filter(os.path.isfile, places)), None)

    def links_of(text: str, folder: Path) -> dict[str, str | None]:
        return {name: find(name, folder) for name in _named_files(text)}

    # NVRTC also looks in the working folder, and what it would find there must not go unseen.
    links = links_of(source, folders[0] if folders else Path())
    links = {name: path or find(name, Path()) for name, path in links.items()}
    headers: dict[str, Header] = {}
    waiting = list(links.values())
    while waiting:
        if (path := waiting.pop()) and path not in headers:
            text = read_text(path, MOST_HEADER_BYTES)
            headers[path] = Header(text, links_of(text, Path(path).parent))
            waiting += headers[path].links.values()
    return _included(links, headers)


def linked(text: str, links: Mapping[str, str | None]) -> str:
    """NVRTC knows a header that it is handed by one name alone, so each #include of the author's gets its full path."""
    return _INCLUDE.sub(lambda line: f'{line[1]}"{path}"' if (path := links.get(line[2])) else line[0], text)


def supplied_headers(included: Included) -> dict[str, str]:
    """The text of each header that NVRTC is handed, by name. It reads only CUDA's own from the disk."""
    every_links = [included.links, *(header.links for header in included.headers.values())]
    missing = {name[1:-1] for links in every_links for name, path in links.items() if path is None}
    missing |= {"stdint.h", "stdlib.h"}  # for cuda.h
    return {
        PRELUDE: Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8"),
        **{name: text for name in sorted(missing) if (text := _stand_in(name))},
        **{path: linked(*header) for path, header in included.headers.items()},
    }


@functools.cache
def cuda_folders() -> tuple[Path, ...]:
    """CUDA's own headers and libcu++'s, from NVIDIA's wheels or else from a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(Path(folder) for library in ("cudart", "cccl") if (folder := find_nvidia_header_directory(library)))


@functools.cache
def library_version() -> str:
    """Changes with the headers that are not the author's. Like NVRTC's version, it makes no winner stale."""
    names = ("cuda_runtime_api.h", "cuda/std/__cccl/version.h")
    files = [Path(__file__).with_name("prelude.cuh"), *(folder / name for folder in cuda_folders() for name in names)]
    return _digest("".join(read_text(path, MOST_HEADER_BYTES) for path in files if path.exists()))


def implied_includes(code: str) -> str:
    """A line for each standard header that `code` uses, whether or not it includes it."""
    used = (header for header, names in _DECLARED_IN.items() if re.search(rf"(?<!cuda::)\bstd::({names})\b", code))
    return "".join(f"#include <{header}>\n" for header in used)


def advice_for(header: str) -> str:
    """What to do about a header that the compiler could not find."""
    if re.match(r"cute/|cutlass/", header):
        return 'name CUTLASS in the family\'s TOML file, as in include = ["~/cutlass/include"]'
    if re.match(r"(cuda|cub|thrust|crt|nv|cooperative_groups)[/_.]|mma\.h|vector_types\.h", header):
        return "CUDA's headers are missing: pip install 'tunegen[headers]', or set CUDA_HOME to a toolkit"
    return "put it beside the source, or add its folder to `include` in the family's TOML file"


def _stand_in(name: str) -> str | None:
    standard = re.sub(r"(\w+)\.h", r"c\1", name)  # <float.h> is <cfloat>
    if standard in _IN_PRELUDE or name == "math.h":  # NVRTC has C's functions, and libcu++'s <cmath> takes a second
        return f"#include <{PRELUDE}>\n"
    if standard in _IN_LIBCUDACXX:
        return f"#include <{PRELUDE}>\n#include <cuda/std/{standard}>\nnamespace std {{ using namespace cuda::std; }}\n"
    return "// Only host code needs this header.\n" if _FOR_THE_HOST.fullmatch(name) else None


def _included(links: Mapping[str, str | None], headers: Mapping[str, Header]) -> Included:
    """Paths are no part of the digest, so that a folder may move."""
    digests = " ".join(_digest(header.text) for header in headers.values())
    return Included(digests and _digest(digests), links, headers)


@functools.lru_cache(maxsize=1024)
def _named_files(text: str) -> list[str]:
    return _NAMED_FILE.findall(text)


@functools.lru_cache(maxsize=1024)
def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
