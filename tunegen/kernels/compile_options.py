"""What the compiler needs besides a kernel's source. Built-in kernels need nothing."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tunegen.errors import InvalidValue
from tunegen.files import user_path
from tunegen.kernels.headers import Included, find_included
from tunegen.kernels.space import Space, line_of
from tunegen.kernels.text import read_source

KEYS = ("include", "flags")

# So that a build's flags can be pasted. NVRTC always optimises, has no host side, and is given the GPU's architecture.
_NVCC_ONLY = re.compile(
    r"-O\d|--?(expt-[\w-]+|extended-lambda)|--?(gencode|generate-code|arch|gpu-architecture|Xcompiler)(=.*)?"
)
_TAKES_THE_NEXT = re.compile(r"--?(gencode|generate-code|arch|gpu-architecture|Xcompiler|Xptxas|std|maxrregcount|D|U)")


@dataclass(frozen=True)
class CompileOptions:
    flags: tuple[str, ...] = ()
    folders: tuple[Path, ...] = ()  # the author's, searched in this order
    included: Included = dataclasses.field(default_factory=Included)
    cpp_names: tuple[str, ...] = ()  # the entries whose symbols are mangled, such as `gemv<8, 512>`

    def with_headers(self, source: str) -> "CompileOptions":
        """With the headers of `source` as they are on the disk now."""
        if "include" not in source:
            return self
        defines = [f"#define {flag[2:].replace('=', ' ', 1)}\n" for flag in self.flags if flag.startswith("-D")]
        return dataclasses.replace(self, included=find_included("".join([*defines, source]), self.folders))

    @property
    def effect(self) -> str:
        """What changes the code besides its source, as text to hash."""
        return "".join(f" {word!r}" for word in (*self.flags, self.included.digest) if word)


def read_options(space: Space, path: Path, beside: Path) -> CompileOptions:
    """The `include` and `flags` of the space at `path`, for a source in the folder `beside`."""

    def refuse(key: str, reason: str) -> NoReturn:
        raise InvalidValue(f"{path}:{line_of(key, read_source(path))}: {reason}")

    include, flags = (space.extras.get(key, []) for key in KEYS)
    for key, texts in zip(KEYS, (include, flags), strict=True):
        if not isinstance(texts, list) or not all(isinstance(text, str) and text.strip() for text in texts):
            refuse(key, f"`{key}` must be a list of strings")
    folders = [user_path(path.parent / user_path(os.path.expandvars(text))).resolve() for text in include]
    if lost := [folder for folder in folders if not folder.is_dir()]:
        refuse("include", f"there is no folder {lost[0]} to include")
    if hidden := [flag for flag in flags if re.match(r"\s*(-I|-include|--include-path|--pre-include)", flag)]:
        refuse("flags", f"{hidden[0]}: give folders in `include`, and #include files, so that their changes are seen")
    return CompileOptions(tuple(flag for flag in _joined(flags) if not _NVCC_ONLY.fullmatch(flag)), (beside, *folders))


def _joined(flags: list[str]) -> list[str]:
    """One word for each flag, whether its value came after a space or as the next item."""
    joined: list[str] = []
    for word in (word for flag in flags for word in _words(flag.strip())):
        if joined and _TAKES_THE_NEXT.fullmatch(joined[-1]):
            joined[-1] += word if joined[-1] in ("-D", "-U") else f"={word}"
        else:
            joined.append(word)
    return joined


def _words(flag: str) -> list[str]:
    words = flag.split(maxsplit=1)
    return words if _TAKES_THE_NEXT.fullmatch(words[0]) else [flag]
