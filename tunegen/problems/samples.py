"""The inputs and the tolerance of an op that states none of its own."""

import torch

from tunegen.problems.op import Spec
from tunegen.problems.scalars import Scalar


def random_tensor(spec: Spec, generator: torch.Generator) -> torch.Tensor:
    dtype, device = getattr(torch, spec.dtype), generator.device
    if dtype.is_floating_point:
        return torch.randn(spec.shape, generator=generator, device=device).to(dtype)
    noise = torch.randint(256, (spec.nbytes,), generator=generator, device=device, dtype=torch.uint8)
    return noise.view(dtype).view(spec.shape)


def random_scalar(scalar: Scalar, generator: torch.Generator) -> int | float:
    """Neither the default nor 0 or 1, so that a kernel which ignores it is wrong."""
    whole = int(torch.randint(2, 100, (), generator=generator, device=generator.device))
    value = 1.25 + whole / 128 if scalar.dtype.startswith("float") else whole
    return value + (value == scalar.default)


def rounding_tolerance(expected: torch.Tensor, dtype_name: str) -> torch.Tensor:
    """Integers are exact. Floats may be off by a rounding of themselves and of a typical element."""
    dtype = getattr(torch, dtype_name)
    if not dtype.is_floating_point:
        return torch.zeros_like(expected)
    limits, fp32_summation = torch.finfo(dtype), 1e-5
    return max(limits.eps, fp32_summation) * (expected.abs() + expected.square().mean().sqrt() + limits.smallest_normal)
