"""NVRTC, and the cache of what it has compiled."""

import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from tunegen.errors import TunegenError
from tunegen.files import cache_path, write_atomically
from tunegen.kernels import compile_errors, headers
from tunegen.kernels.compile_options import CompileOptions
from tunegen.kernels.family import Kernel
from tunegen.kernels.launch import Launch

_FLAGS = ("-std=c++17", "-default-device")
_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileError(TunegenError):
    """NVRTC refused a kernel. The message holds its errors, and opens with the first."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    symbols: list[str]  # for each of the options' `cpp_names`


class Binary(NamedTuple):
    """A kernel that is ready to load: the entries of its launch are the cubin's symbols."""

    cubin: bytes
    launch: Launch


@functools.cache
def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        raise TunegenError("NVRTC is missing: install torch's CUDA build, or tunegen's `nvrtc` extra") from None
    return f"{major}.{minor}"


def compile_kernel(kernel: Kernel, arch: str) -> Binary:
    return _binary(kernel, compile_cubin(kernel.source, arch, options=kernel.options))


def cached_binary(kernel: Kernel, arch: str) -> Binary:
    return _binary(kernel, _cached(kernel.source, arch, kernel.options))


def cached_cubin(source: str, arch: str) -> bytes:
    """For source that is no family's."""
    return _cached(source, arch, CompileOptions().with_headers(source)).cubin


def compile_cubin(source: str, arch: str, *extra_flags: str, options: CompileOptions | None = None) -> Compiled:
    """NVRTC releases the GIL, so threads can compile side by side."""
    nvrtc_version()  # says what to install if NVRTC is missing
    options = options or CompileOptions().with_headers(source)
    with _run_nvrtc(source, options, [f"-arch={arch}", *extra_flags]) as (program, failure):
        log = _log(program)
        if not failure:
            cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            symbols = [nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode() for name in options.cpp_names]
            return Compiled(cubin, log, symbols)
    if compile_errors.PTX_PLACE.search(log):
        with _run_nvrtc(source, options, [f"-arch={arch}", "-lineinfo", *extra_flags]) as (program, _):
            ptx = _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(errors="replace")
            log = compile_errors.with_source_lines(_log(program), ptx)
    raise CompileError(compile_errors.errors_of(log) or failure)


@contextmanager
def _run_nvrtc(source: str, options: CompileOptions, flags: Sequence[str]) -> Iterator[tuple[Any, str]]:
    """The program, and the name of its failure if it has one."""
    flags, supplied = [*_FLAGS, *flags, *options.flags], {}
    if _needs_headers(options):
        source, supplied = headers.linked(source, options.included.links), headers.supplied_headers(options.included)
        flags += [f"-I{folder}" for folder in (*options.folders, *headers.cuda_folders())]
    texts, names = [text.encode() for text in supplied.values()], [os.fsencode(name) for name in supplied]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        for cpp_name in options.cpp_names:
            nvrtc.nvrtcAddNameExpression(program, cpp_name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        yield program, status.name if status else ""
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _needs_headers(options: CompileOptions) -> bool:
    return bool(options.included.links or options.cpp_names)


def _output(program: Any, size_of: Callable[..., Any], copy: Callable[..., Any]) -> bytes:
    content = bytearray(size_of(program)[1] or 0)
    copy(program, content)
    return bytes(content)


def _log(program: Any) -> str:
    log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    return log.decode(errors="replace").strip("\0\n ")


def _binary(kernel: Kernel, compiled: Compiled) -> Binary:
    symbols = dict(zip(kernel.options.cpp_names, compiled.symbols, strict=True))
    passes = (dataclasses.replace(each, entry=symbols.get(each.entry, each.entry)) for each in kernel.launch.passes)
    return Binary(compiled.cubin, dataclasses.replace(kernel.launch, passes=tuple(passes)))


def _cached(source: str, arch: str, options: CompileOptions) -> Compiled:
    """Compile once for each code, headers, flags and compiler. The source is kept beside the cubin, for reading."""
    folder = _cache_folder(source, arch, options)
    if compiled := _read_cache(folder, options):
        return compiled
    compiled = compile_cubin(source, arch, options=options)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "kernel.cu", source.encode())
        _write_whole(folder / "kernel.cubin", compiled.cubin)
        if compiled.symbols:
            _write_whole(folder / "symbols", " ".join(compiled.symbols).encode())
    except OSError:
        _warn_unwritable(cache_path())
    return compiled


def _cache_folder(source: str, arch: str, options: CompileOptions) -> Path:
    key = repr((source, arch, _FLAGS, nvrtc_version())) + options.effect
    if _needs_headers(options):
        key += repr((options.cpp_names, headers.library_version()))
    return cache_path() / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read_cache(folder: Path, options: CompileOptions) -> Compiled | None:
    cubin = _read_whole(folder / "kernel.cubin")
    symbols = _read_whole(folder / "symbols") if options.cpp_names else b""
    return Compiled(cubin, "", symbols.decode().split()) if cubin and symbols is not None else None


def _read_whole(path: Path) -> bytes | None:
    """The driver takes a cubin without its length, so a cut or damaged one must never reach it."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return body if hashlib.sha256(body).digest() == digest else None


def _write_whole(path: Path, body: bytes) -> None:
    write_atomically(path, body + hashlib.sha256(body).digest())


@functools.cache
def _warn_unwritable(folder: Path) -> None:
    warnings.warn(f"cannot write to {folder}, so each process compiles anew; set TUNEGEN_CACHE", stacklevel=1)
