"""`vllm serve MODEL --quantization tunegen`. docs/vllm-plugin.md says how the parts fit."""

NAME = "tunegen"


def register() -> None:
    """vLLM calls this entry point in each of its processes. It adds a name, and changes nothing else."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from tunegen.vllm_plugin.config import TunegenQuantization

    register_quantization_config(NAME)(TunegenQuantization)
