"""NVRTC, and the cache of what it has compiled."""

import functools
import hashlib
import warnings
from pathlib import Path

from cuda.bindings import nvrtc

from tunegen.errors import TunegenError
from tunegen.files import cache_path, write_atomically

_FLAGS = ("-std=c++17", "-default-device")
_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileError(TunegenError):
    """NVRTC refused a kernel. The message is its log."""


@functools.cache
def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        raise TunegenError("NVRTC is missing: install torch's CUDA build, or tunegen's `nvrtc` extra") from None
    return f"{major}.{minor}"


def compile_cubin(source: str, arch: str, *extra_flags: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log. NVRTC releases the GIL, so threads can compile side by side."""
    nvrtc_version()  # says what to install if NVRTC is missing
    flags = [flag.encode() for flag in (f"-arch={arch}", *_FLAGS, *extra_flags)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.decode(errors="replace").strip("\0\n ")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(log or status.name)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, arch: str) -> bytes:
    """Compile once for each code, flags and compiler. The source is kept beside the cubin, for reading."""
    key = hashlib.sha256(repr((source, arch, _FLAGS, nvrtc_version())).encode()).hexdigest()[:32]
    folder = cache_path() / key
    if cubin := _read_whole(folder / "kernel.cubin"):
        return cubin
    cubin, _ = compile_cubin(source, arch)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "kernel.cu", source.encode())
        write_atomically(folder / "kernel.cubin", cubin + hashlib.sha256(cubin).digest())
    except OSError:
        _warn_unwritable(cache_path())
    return cubin


def _read_whole(path: Path) -> bytes | None:
    """The driver takes a cubin without its length, so a cut or damaged one must never reach it."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    cubin, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


@functools.cache
def _warn_unwritable(folder: Path) -> None:
    warnings.warn(f"cannot write to {folder}, so each process compiles anew; set TUNEGEN_CACHE", stacklevel=1)
