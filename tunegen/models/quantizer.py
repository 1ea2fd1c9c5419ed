"""tunegen as a quantizer of transformers. Importing this module registers it."""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from tunegen.checkpoints.folder import OWN_METHOD, Checkpoint
from tunegen.checkpoints.roundable import read_skip
from tunegen.checkpoints.stored import Packed, check_shape
from tunegen.errors import InvalidValue
from tunegen.experts.description import read_description
from tunegen.experts.module import Experts
from tunegen.models.conversion import Rounding, rounded_layout
from tunegen.models.layer import Linear, allow_activations
from tunegen.models.repacking import Repacking
from tunegen.models.replacing import vacate
from tunegen.ops.w4a8 import check_activations

_ROOM = "room"  # a buffer that stands for a packed module's bytes while transformers shares out the devices


@register_quantization_config(OWN_METHOD)
class TunegenConfig(QuantizationConfigMixin):
    """Makes transformers' `from_pretrained` round a dense model as it loads it. The options are `quantize_model`'s.

    `modules_to_not_convert` is transformers' name for `skip`.
    """

    activations: str | None = None  # saved only if it is set, since older versions refuse the key

    def __init__(
        self,
        format: str = "int4",
        group_size: int | None = None,
        zero_point: bool = False,
        *,
        skip: Sequence[str] | None = None,
        activations: str | None = None,
        modules_to_not_convert: Sequence[str] | None = None,
        **unknown: Any,
    ) -> None:
        if names := unknown.keys() - {"quant_method"}:
            raise InvalidValue(f"TunegenConfig has no option {min(names)!r}; if a newer tunegen saved it, upgrade")
        check_activations(activations)
        layout = rounded_layout(format, group_size, zero_point)
        self.quant_method: Any = OWN_METHOD
        self.format, self.group_size, self.zero_point = layout.format, layout.group_size, layout.zero_point
        self.skip = read_skip(skip) + read_skip(modules_to_not_convert)
        if activations:
            self.activations = activations


class OpenedConfig(TunegenConfig):
    """How `load_model` hands the quantizer a checkpoint that it has opened, and the device for the packed modules."""

    def __init__(self, checkpoint: Checkpoint, packed: Packed, device: torch.device, activations: str | None) -> None:
        saved = checkpoint.stated_quantization.values if checkpoint.is_own else {}
        super().__init__(activations=activations or saved.get("activations"))
        self.opened = checkpoint, packed, device


@register_quantizer(OWN_METHOD)
class TunegenQuantizer(HfQuantizer):
    """transformers loads what is dense. The packed modules are put in place when it has done."""

    is_trainable = is_compileable = True  # it is adapters that train

    def __init__(self, quantization_config: TunegenConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        # Told that a model is quantized already, transformers 5.17 leaves renamed dense tensors in their stored type.
        self._is_saved, self.pre_quantized = self.pre_quantized, False
        self._checkpoint, self._packed, device = vars(quantization_config).pop("opened", (None, None, "cpu"))
        self._device_map: dict[str, Any] = {"": device}
        self._shapes: dict[str, torch.Size] = {}
        self._repacking: Repacking | None = None
        self._rounder: _Rounder | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is called again once "auto" has been worked out."""
        if isinstance(device_map, dict):
            self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        files = [Path(file) for file in checkpoint_files or () if file.endswith(".safetensors")]
        with torch.device("cpu"):  # transformers has made meta the default
            if files:
                self._checkpoint = Checkpoint(files[0].parent, model.name_or_path, files)
                self._packed = Packed(self._checkpoint)
            if self._packed:
                self._is_saved = self._checkpoint.is_own
                self._repacking = Repacking(model, self._checkpoint, self._packed, model.config.dtype)
                for name in self._repacking.sources:
                    model.get_submodule(name).register_buffer(_ROOM, torch.empty(1, device="meta"), persistent=False)
            elif not self._is_saved:
                config: Any = self.quantization_config
                layout = rounded_layout(config.format, config.group_size, config.zero_point)
                self._rounder = _Rounder(Rounding(model, layout, config.skip))
        self._shapes = {name: tensor.shape for name, tensor in [*model.named_parameters(), *model.named_buffers()]}

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """What tunegen saved has the model's own arrangement of tensors."""
        return [each for each in conversions if isinstance(each, WeightRenaming) or not self._is_saved]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._rounder is not None and self._rounder.wants(param_name)

    def get_quantize_ops(self) -> Any:
        return self._rounder

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        module, _, name = param_name.rpartition(".")
        if self._repacking and name == _ROOM and module in self._repacking.sources:
            return self._repacking.nbytes(module)
        if self._rounder and self._rounder.wants(param_name) and param.dim() > 1:
            return self._rounder.rounding.bytes_per_value
        return param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            check_shape(tensor.shape, self._shapes.get(name, tensor.shape), name)  # 5.17 does not, given a quantizer
        config: Any = self.quantization_config
        if self._repacking:
            for name in tqdm(self._repacking.sources, desc="Repacking weights"):
                delattr(model.get_submodule(name), _ROOM)
                self._repacking.install(name, self._device_of(name))
                self._offload_if_asked(model, name)
            config = config if self._is_saved else _describing(model, config.activations)
        elif self._rounder:
            if self._rounder.error:
                raise self._rounder.error
            for name in self._rounder.rounding.places:
                self._rounder.rounding.install(name)
                self._offload_if_asked(model, name)
        allow_activations(model, config.activations)
        model.is_quantized = False  # or transformers would refuse half() and float(), which packed modules allow
        make_savable(model, config)
        return model

    def _device_of(self, module: str) -> torch.device:
        """The map may name the module, one around it, or one of its tensors."""
        inside = f"{module}."
        related = [key for key in self._device_map if not key or inside.startswith(f"{key}.") or key.startswith(inside)]
        place = self._device_map[max(related, key=len)] if related else "cpu"
        return torch.device("cpu" if place == "disk" else place)

    def _offload_if_asked(self, model: nn.Module, name: str) -> None:
        """Beside a GPU, "cpu" and "disk" say where a module waits, and not where it runs."""
        gpus = [place for place in self._device_map.values() if str(place) not in ("cpu", "disk")]
        if gpus and self._device_of(name).type == "cpu":
            import accelerate

            accelerate.cpu_offload(model.get_submodule(name), torch.device(gpus[0]), offload_buffers=True)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Without tunegen, transformers only warns of the unknown method, and draws the missing weights at random.

        A dense weight of the wrong shape makes it raise, so each packed module is saved with one.
        """
        state = model.state_dict()
        for name, module in model.named_modules():
            if isinstance(module, Linear | Experts):
                state[f"{name}.{'weight' if isinstance(module, Linear) else 'down_proj'}"] = torch.zeros(1).byte()
        return state, {}


class _Rounder(ConversionOps):
    """Rounds each parameter as transformers reads it, so that the dense model is never held."""

    def __init__(self, rounding: Rounding) -> None:
        self.rounding = rounding
        self.error: InvalidValue | None = None  # transformers would replace it with one that says less

    def wants(self, key: str) -> bool:
        return key.rpartition(".")[0] in self.rounding.places

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        tensors, model = input_dict, context["model"]
        for key in filter(self.wants, tensors):
            module, parameter = key.rsplit(".", 1)
            values = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            try:
                check_shape(values.shape, model.get_parameter(key).shape, key)
                self.rounding.take(module, parameter, values)
            except InvalidValue as error:
                self.error = self.error or error
            vacate(model.get_submodule(module), parameter)
            context["missing_keys"].discard(key)
        return {key: values for key, values in tensors.items() if not self.wants(key)}


def make_savable(model: nn.Module, config: TunegenConfig) -> None:
    """Have `save_pretrained` write tunegen's config, and every tensor as the model has it."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            make_savable(child, config)
    elif any(isinstance(module, Linear | Experts) for module in model.modules()):
        copies: dict[int, Any] = {}  # other models may have been built from the same config
        copy.deepcopy(model.config, copies).quantization_config = config
        for module in model.modules():
            if id(vars(module).get("config")) in copies:
                module.config = copies[id(module.config)]
            if isinstance(module, PreTrainedModel):
                vars(module).update(hf_quantizer=TunegenQuantizer(config), _weight_conversions=[])


def _describing(model: nn.Module, activations: str | None) -> TunegenConfig:
    """Each module saves its own layout, so this only tells a reader the most common one."""
    layouts: list[Any] = [module.weight.layout for module in model.modules() if isinstance(module, Linear)]
    layouts += [
        read_description(module.layout_text).layout for module in model.modules() if isinstance(module, Experts)
    ]
    options = Counter((layout.format, layout.group_size, layout.zero_point) for layout in layouts)
    return TunegenConfig(*max(options, key=options.__getitem__, default=()), activations=activations)
