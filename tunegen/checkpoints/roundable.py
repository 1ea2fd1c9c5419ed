"""Which modules of a dense torch model are rounded. Planning and `quantize_model` both ask here."""

import copy
import fnmatch
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from tunegen.checkpoints.mixtures import holds_experts
from tunegen.errors import InvalidValue

# Rounding these costs much accuracy for little time, so quantizers leave them alone.
USUALLY_DENSE = re.compile(
    r"(^|\.)(lm_head|embed_out|score|classifier|gate|gate\.wg|shared_expert_gate|shared|wte|wpe|dt_proj)$"
    r"|(^|\.)router(\.|$)|embed|relative_attention_bias|vision|visual|audio_tower|_projector"
)
# These pass their layers' weights to fused kernels instead of calling the layers.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
# RWKV rescales these in place when it first runs.
_WRITTEN = {("RwkvSelfAttention", "output"), ("RwkvFeedForward", "value")}
_PLAIN_METHODS = {"forward", "reset_parameters", "extra_repr"}


def roundable(model: nn.Module, skip: Sequence[str] = ()) -> list[list[str]]:
    """The names of each layer or mixture to round. One that is used twice has two."""
    modules = dict(model.named_modules(remove_duplicate=False))
    kept = _skipped(list(modules), skip) | _tied(model, modules) | _kept_in_float32(model, list(modules))
    places: dict[int, list[str]] = {}
    for name, module in modules.items():
        if name and (holds_experts(module) or matrix_shape(module)):
            places.setdefault(id(module), []).append(name)
    return [names for names in places.values() if all(n not in kept and _is_called(n, modules) for n in names)]


def matrix_shape(module: nn.Module) -> tuple[int, int] | None:
    """N and K, if all that the module does is to multiply by a dense weight and add a bias."""
    if not (isinstance(module, nn.Linear) or is_transposed(module)):
        return None
    state = {name for name, _ in [*module.named_parameters(), *module.named_buffers(), *module.named_children()]}
    is_patched = "forward" in vars(module) and not hasattr(module, "_hf_hook")  # accelerate's only moves tensors
    if state - {"bias"} != {"weight"} or is_patched or nn.parameter.is_lazy(module.get_parameter("weight")):
        return None
    rows, columns = module.get_parameter("weight").shape
    if is_transposed(module):
        return columns, rows
    return (rows, columns) if type(module) is nn.Linear or _is_plain_subclass(module) else None


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers are transformers' Conv1D, whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def read_skip(skip: object) -> list[str]:
    names = [skip] if isinstance(skip, str) else [] if skip is None else skip
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) and name for name in names):
        raise InvalidValue(f"skip must list names of modules, not {skip!r:.80}")
    return sorted(names)


def _is_plain_subclass(layer: nn.Module) -> bool:
    """Falcon's only spells the product differently. A small copy is tried, on values large and small."""
    classes = [each for each in type(layer).__mro__ if each not in nn.Linear.__mro__]
    added = {name for each in classes for name in vars(each) if not name.startswith("__")}
    if added - _PLAIN_METHODS or len(inspect.signature(type(layer).forward).parameters) != 2:
        return False
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0), device="cpu").bfloat16()
    x, weight, bias = values[0] * torch.logspace(-3, 4, 8, device="cpu").bfloat16()[:, None], values[1], values[2, 0]
    small = copy.copy(layer)
    vars(small)["_parameters"] = parameters = {"weight": weight, "bias": None if layer.bias is None else bias}
    try:
        with torch.random.fork_rng(devices=[]):  # it may hold a dropout
            for training in (False, True):
                y = type(layer).forward(small.train(training), x)
                torch.testing.assert_close(y, nn.functional.linear(x, **parameters), rtol=0.02, atol=0.05)
    except Exception:
        return False
    return True


def _is_called(name: str, modules: dict[str, nn.Module]) -> bool:
    """Whether the model calls the layer as one of its large products."""
    parts = name.split(".")
    for depth, child in enumerate(parts):
        parent = modules[".".join(parts[:depth])]
        if hasattr(type(parent), "adapter_layer_names"):  # PEFT's wrapper of a layer
            if child != "base_layer":
                return False
            _check_adapter(parent, name)
    if isinstance(parent, _READ_WEIGHTS) or (type(parent).__name__, parts[-1]) in _WRITTEN:
        return False
    return not USUALLY_DENSE.search(name.replace(".base_layer", ""))


def _check_adapter(wrapper: nn.Module, name: str) -> None:
    if any(getattr(wrapper, "use_dora", {}).values()) or hasattr(wrapper, "parameter_name"):
        raise InvalidValue(f"the adapter on {name} needs its dense weight (DoRA or target_parameters); merge it first")


def _skipped(modules: list[str], skip: Sequence[str]) -> set[str]:
    """An entry is a run of whole parts of a name, in which * stands for anything."""
    dotted = {f".{module}.": module for module in modules}
    found = {entry: fnmatch.filter(dotted, f"*.{entry.strip('.')}.*") for entry in skip}
    if unused := [entry for entry in skip if not found[entry]]:
        warnings.warn(f"skip names {', '.join(unused)}, but the model has no such module", stacklevel=2)
    return {dotted[name] for names in found.values() for name in names}


def _tied(model: nn.Module, modules: dict[str, nn.Module]) -> set[str]:
    """While transformers loads a model, its ties are only declared."""
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    shared = {name for name, module in modules.items() if owners[id(module._parameters.get("weight"))] > 1}
    declared = vars(model).get("all_tied_weights_keys", {})
    return shared | {key.rpartition(".")[0] for pair in declared.items() for key in pair}


def _kept_in_float32(model: nn.Module, modules: list[str]) -> set[str]:
    """transformers names the layers whose results would overflow, such as T5's wo."""
    parts = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if getattr(model, "dtype", None) == torch.float16:
        parts += getattr(model, "_keep_in_fp32_modules", None) or ()
    return {module for module in modules if any(f".{part}." in f".{module}." for part in parts)}
