"""Calling the CUDA driver: its errors and its contexts. A Python export holds this file whole."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from tunegen.errors import TunegenError


class CudaError(TunegenError):
    """A call to the driver failed."""


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        raise CudaError(result[0].name)
    return result[1] if len(result) > 1 else None


@functools.cache
def _primary_context(index: int) -> Any:
    check(driver.cuInit(0))
    return check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Make the context that torch uses on that device current, in a thread that may have none."""
    check(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        check(driver.cuCtxPopCurrent())
