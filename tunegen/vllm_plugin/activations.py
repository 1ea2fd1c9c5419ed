"""The 8-bit type, if any, to which a linear layer may round x."""

import functools
from typing import Any

from torch import nn
from vllm.config import VllmConfig

from tunegen.checkpoints.quantization import Quantization
from tunegen.errors import InvalidValue
from tunegen.vllm_plugin import versions
from tunegen.vllm_plugin.options import read_options


class Activations:
    """For one model: what the user asks for, or else what the checkpoint declares."""

    def __init__(self, config: VllmConfig, quant_config: Any) -> None:
        self._asked, self._quant_config = read_options(config).activations, quant_config

    def of(self, layer: nn.Module, prefix: str) -> str | None:
        if self._asked or hasattr(layer, "scheme"):
            return self._asked or versions.declared_activations(layer)
        # vLLM drops what GPTQ's, AWQ's and AutoRound's configs say of activations.
        parent, dot, role = prefix.rpartition(".")
        parts = self._quant_config.packed_modules_mapping.get(role, [role])
        try:
            schemes = [self._quantization.declared(parent + dot + part) for part in parts]
        except InvalidValue:  # vLLM reads some configs that tunegen does not
            return None
        declared, *others = {scheme.activations if scheme else None for scheme in schemes}
        return None if others else declared

    @functools.cached_property
    def _quantization(self) -> Quantization:
        return Quantization(self._quant_config.as_stated)
