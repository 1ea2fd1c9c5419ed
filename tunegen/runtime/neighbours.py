"""The ops between a decoder's linear layers, on tensors [..., N]. They work under torch.compile and in CUDA graphs."""

from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.ops import built_in
from tunegen.runtime.binding import describe
from tunegen.runtime.calls import call


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    rows = _rows("x", x)
    y = call(built_in("rms_norm"), {"x": rows, "gain": gain, "eps": eps}, m=rows.shape[0], n=x.shape[-1], dtype=x.dtype)
    return _shaped_as(x, y)


def add_rms_norm(
    x: Tensor, residual: Tensor, gain: Tensor, eps: float, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum. If `in_place`, they overwrite `x` and `residual`."""
    inputs = {"x": _rows("x", x), "residual": _rows("residual", residual)}
    out = {"y": inputs["x"], "sum": inputs["residual"]} if in_place else None
    fields = {"m": inputs["x"].shape[0], "n": x.shape[-1], "dtype": x.dtype, "residual": True}
    results = call(built_in("rms_norm"), inputs | {"gain": gain, "eps": eps}, out, **fields)
    y, total = _shaped_as(x, results["y"]), _shaped_as(residual, results["sum"])
    if not in_place:
        return y, total
    for given, result in ((x, y), (residual, total)):
        if given.dim() != 2 and not given.is_contiguous():  # its rows may have been a copy
            given.copy_(result)
    return x, residual


def silu_mul(x: Tensor) -> Tensor:
    """`silu(x[..., :n]) * x[..., n:]`."""
    rows = _rows("x", x)
    return _shaped_as(x, call(built_in("silu_mul"), {"x": rows}, m=rows.shape[0], n=x.shape[-1] // 2, dtype=x.dtype))


def _rows(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.dim() or not tensor.shape[-1]:
        raise InvalidValue(f"{name} must be a tensor [..., N], not {describe(tensor)}")
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def _shaped_as(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[-1])
