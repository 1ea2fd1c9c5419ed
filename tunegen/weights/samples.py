"""Random weights for checking and timing kernels."""

import torch

from tunegen.weights.floats import SCALE_DTYPES
from tunegen.weights.formats import Layout
from tunegen.weights.weight import Weight, pack


def random_weight(layout: Layout, reordered: bool, generator: torch.Generator) -> Weight:
    """Every code and zero point, and scales that differ enough for a misplaced one to show."""
    device, by_group = generator.device, (layout.n, layout.groups)

    def codes(*shape: int) -> torch.Tensor:
        drawn = torch.randint(2**layout.kind.bits, shape, generator=generator, device=device, dtype=torch.uint8)
        return drawn if layout.kind.bits == 4 else drawn.masked_fill_(layout.kind.decode(drawn, None).isnan(), 0)

    # The smaller of these are subnormal as e4m3. Wider codes get smaller scales, to keep sums within float16.
    scales = torch.exp2(-layout.kind.bits - 4 * torch.rand(by_group, generator=generator, device=device))
    return pack(
        layout.format,
        layout.group_size,
        codes(layout.n, layout.k),
        scales.to(SCALE_DTYPES[layout.scale_type]),
        codes(*by_group) if layout.zero_point else None,
        0.5 + torch.rand(layout.n, generator=generator, device=device),
        torch.randperm(layout.k, generator=generator, device=device) if reordered else None,
    )
