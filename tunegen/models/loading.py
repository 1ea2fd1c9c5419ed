"""`load_model`: a quantized checkpoint as a transformers model."""

from collections.abc import Mapping
from typing import Any

import torch

from tunegen.checkpoints.folder import Checkpoint, open_checkpoint
from tunegen.checkpoints.skeleton import import_transformers, model_class, read_config, unbuildable
from tunegen.checkpoints.stored import Packed, check_shape
from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import StrPath
from tunegen.ops.w4a8 import check_activations
from tunegen.problems import OneOf
from tunegen.weights.weight import usable_device

_HUB_OPTIONS = {"revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder"}
_REFUSED_OPTIONS = {"config", "quantization_config", "state_dict", "variant", "gguf_file", "key_mapping", "tp_plan"}


def load_model(
    path: StrPath,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | str | None = None,
    *,
    activations: str | None = None,
    **options: Any,
) -> Any:
    """The model in a folder, or on the Hub, with a `Linear` or `Experts` for each quantized module.

    `dtype` is float16 or bfloat16, by default the config's. Modules are repacked one at a time on their device.
    `activations` is as in `linear`; by default, it is what the model had if tunegen saved it.
    `options` are those of transformers' `from_pretrained`, such as `device_map` and `revision`.
    """
    transformers, device = import_transformers(), usable_device(device)
    from tunegen.models.quantizer import OpenedConfig

    check_activations(activations)
    if refused := options.keys() & _REFUSED_OPTIONS:
        raise InvalidValue(f"load_model takes no {min(refused)}: the checkpoint and its config decide that")
    if (is_mapped := options.get("device_map") is not None) and device.type != "cpu":
        raise InvalidValue("give load_model a device or a device_map, not both")
    options.pop("trust_remote_code", None)
    checkpoint = open_checkpoint(path, True, **{name: options.pop(name) for name in options.keys() & _HUB_OPTIONS})
    packed = _packed(checkpoint)
    asked = dtype or options.pop("torch_dtype", None) or "auto"
    dtype = str(OneOf("bfloat16", "float16").read("dtype", checkpoint.dtype if asked == "auto" else asked))
    config, options = read_config(checkpoint.json_object("config.json"), **options)
    wants_report = options.pop("output_loading_info", False)
    try:
        options.setdefault("generation_config", _generation_config(checkpoint, transformers.GenerationConfig))
        model, report = model_class(config).from_pretrained(
            None,  # transformers knows fewer names and encodings of files than people have
            config=config,
            state_dict=checkpoint.read_all(),
            quantization_config=OpenedConfig(checkpoint, packed, device, activations),
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            **{"use_kernels": False, **options, "ignore_mismatched_sizes": True},
        )
    except (TunegenError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a wrong value in a config can raise anything
        raise unbuildable(checkpoint.name, error) from error
    _check_complete(model, report)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    if not is_mapped:  # on the CPU, the dense tensors are still mapped from files that may change
        model._apply(lambda tensor: tensor.to(device, copy=device.type == "cpu"))
    model.requires_grad_(False)
    return (model, report) if wants_report else model


def _packed(checkpoint: Checkpoint) -> Packed:
    if not checkpoint.modules:
        raise InvalidValue(f"{checkpoint.name} has no .safetensors file, and tunegen reads no pickled weights")
    if not (packed := Packed(checkpoint)):
        advice = "load it with from_pretrained and a TunegenConfig, or use quantize_model"
        raise InvalidValue(f"{checkpoint.name} has no packed layer; {advice}")
    return packed


def _generation_config(checkpoint: Checkpoint, kind: Any) -> Any:
    """Older checkpoints keep these settings in config.json."""
    if stated := checkpoint.json("generation_config.json").values:
        return kind.from_dict(stated)
    return kind.from_model_config(checkpoint.json_object("config.json"))


def _check_complete(model: Any, report: Mapping[str, Any]) -> None:
    """transformers would log these, and go on with random values."""
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        check_shape(stored, wanted, key)
    if report["missing_keys"]:
        raise InvalidValue(f"the checkpoint lacks the tensor {min(report['missing_keys'])}")
    if report["unexpected_keys"]:
        owner = f"the {type(model).__name__} that config.json describes"
        raise InvalidValue(
            f"the checkpoint has {min(report['unexpected_keys'])}, but {owner} has no such module or tensor"
        )
