"""From the log of a failed compile to a message that opens with the first error, at the author's own line."""

import os
import re

from tunegen.kernels.headers import advice_for

_ERROR = re.compile(r"\b(error|fatal)( #[\w-]+)? *:")
_NOT_AN_ERROR = re.compile(r"\b(warning|remark|info)( #[\w-]+)? *:|^Remark:|detected in the compilation|^Compilation")
_MISSING_HEADER = re.compile(r'(?:cannot|could not) open source file "([^"]+)".*')
PTX_PLACE = re.compile(r"^ptxas application ptx input, line (\d+); error *:", re.MULTILINE)


def errors_of(log: str) -> str:
    """Each error with the lines that explain it, and no warning."""
    kept, in_error = [], False
    for line in log.splitlines():
        if not line.startswith(" ") and (_ERROR.search(line) or _NOT_AN_ERROR.search(line)):
            in_error = bool(_ERROR.search(line))
        if in_error and line.strip():
            kept.append(_MISSING_HEADER.sub(lambda found: f'cannot find "{found[1]}": {advice_for(found[1])}', line))
    return "\n".join(kept) or log


def with_source_lines(log: str, ptx: str) -> str:
    """The assembler counts lines of PTX. Compiled with -lineinfo, the PTX says where each came from."""
    files = {number: _unescaped(name) for number, name in re.findall(r'(?m)^\s*\.file\s+(\d+) "(.*)"', ptx)}
    lines = ptx.splitlines()

    def place(error: re.Match[str]) -> str:
        before = re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines[: int(error[1])]))
        return f"{files[before[-1][0]]}({before[-1][1]}): error:" if before else error[0]

    return PTX_PLACE.sub(place, log)


def _unescaped(name: str) -> str:
    """PTX spells the bytes of a name that are not ASCII in octal."""
    return os.fsdecode(name.encode().decode("unicode_escape").encode("latin-1"))
