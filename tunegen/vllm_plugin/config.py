"""What `--quantization tunegen` selects: the config that vLLM would have made, with its layers watched."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from tunegen.vllm_plugin import NAME
from tunegen.vllm_plugin.mixins import mix_into


class TunegenQuantization(QuantizationConfig):
    """It is never instantiated: `from_config` gives vLLM's own config for the checkpoint."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        """Where older GPTQ and AWQ checkpoints keep what config.json lacks."""
        return ["quantize_config.json", "quant_config.json"]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from tunegen.vllm_plugin.gptq import gptq_config

        config = {"quant_method": "awq" if "zero_point" in config else "gptq"} | config
        stock = get_quantization_config(_stock_name(config))
        made = gptq_config(stock, config) if config["quant_method"] == "gptq" else stock.from_config(config)
        made.as_stated = config
        mix_into(made, _Watching)
        return made


def _stock_name(config: dict[str, Any]) -> str:
    claims = (get_quantization_config(name).override_quantization_method(config, None) for name in QUANTIZATION_METHODS)
    return next(filter(None, claims), config["quant_method"])


class _Watching(QuantizationConfig):
    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from tunegen.vllm_plugin.loading import watch

        method = super().get_quant_method(layer, prefix)
        watch(layer, prefix, method, self)
        return method
