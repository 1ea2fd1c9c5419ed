"""What the torch modules that keep packed tensors as their buffers have in common."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tunegen.errors import InvalidValue

SAVED_LAYOUT = "_extra_state"  # torch's key for what a module adds to its state_dict


def text_as_tensor(text: str) -> Tensor:
    """So that safetensors can hold it."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def saved_text(saved: object) -> str:
    if not isinstance(saved, Tensor) or saved.dtype != torch.uint8 or saved.dim() != 1 or saved.is_meta:
        raise InvalidValue(f"a saved {SAVED_LAYOUT} must be a vector of bytes with data, not {saved!r:.80}")
    return bytes(saved.tolist()).decode(errors="replace")


def check_order(order: Tensor) -> None:
    """Kernels read `x` at these places, unchecked."""
    if not order.is_meta and (order.sort().values != torch.arange(order.shape[-1], device=order.device)).any():
        raise InvalidValue("a saved order is damaged: it is not a permutation of the columns")


def keeping_types(convert: Callable[[Tensor], Tensor], packed: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """For a module's `_apply`: `half()` and its like may move the packed tensors, but not cast them."""
    kept = set(map(id, packed))

    def converted(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        return tensor.to(result.device) if id(tensor) in kept and result.dtype != tensor.dtype else result

    return converted
