"""All that differs between the releases of vLLM that are supported, 0.26 to 0.35, but for `gptq.py`."""

from typing import Any

from torch import nn


def stated(setting: str, layer: nn.Module, method: Any) -> Any:
    """A setting of this layer's quantization, which each method and release keeps somewhere else."""
    scheme = getattr(method, "scheme", None)  # AutoRound's wraps a GPTQ or an AWQ method
    inner = getattr(scheme, "linear_method", None) or getattr(scheme, "inner_method", None)
    holders = (layer, method, getattr(inner or method, "quant_config", None), getattr(layer, "scheme", None))
    return next((getattr(holder, setting) for holder in holders if hasattr(holder, setting)), None)


def is_act_order(layer: nn.Module, method: Any) -> bool:
    by_flag = stated("desc_act", layer, method) or stated("has_g_idx", layer, method)
    return bool(by_flag) or stated("actorder", layer, method) in ("group", "dynamic")


def declared_activations(layer: nn.Module) -> str | None:
    """The 8-bit type of x that the checkpoint was made for, as compressed-tensors' scheme for this layer shows it."""
    scheme = getattr(layer, "scheme", None)
    if type(scheme).__name__ == "CompressedTensorsW4A8Fp8":
        return "fp8"
    inputs = getattr(scheme, "input_quant", None)
    return None if inputs is None or inputs.num_bits != 8 else "fp8" if inputs.type == "float" else "int8"


def columns_of(layer: nn.Module) -> int:
    """This rank's K. Replicated layers and the head have no partition in 0.26."""
    names = ("input_size_per_partition", "input_size", "embedding_dim")
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


def take_plain_inputs(layer: nn.Module) -> None:
    """From 0.35, an activation may round its result for the kernel that vLLM had chosen for the next layer."""
    layer.requires_unquantized_input = True  # type: ignore[assignment]


def reload_by_layers(model: nn.Module) -> None:
    """0.35 may reload straight into the checkpoint's parameters, unless the model has no record of them."""
    for record in ("_ckpt_param_names", "_ckpt_modules"):
        vars(model).pop(record, None)


def norms_join_the_all_reduce(config: Any) -> bool:
    """Whether vLLM's compiler fuses them with what the ranks exchange, which it could not do with ours."""
    passes = config.compilation_config.pass_config
    return bool(passes.fuse_allreduce_rms or getattr(passes, "enable_sp", False))


def is_norm_from_transformers(module: nn.Module) -> bool:
    """0.35 runs Llama, Qwen2 and others as transformers' own modules, with its layers put into them."""
    return type(module).__name__ == "TPAwareRMSNorm"


def bare_activation(module: nn.Module) -> Any:
    """In those models it is wrapped, and is also given the next layer."""
    return module.act if type(module).__name__ == "ActAndMulQuant" else module
