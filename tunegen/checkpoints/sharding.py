"""Layers as a server has them: shared out among tensor-parallel devices, and joined where they have one input."""

from dataclasses import replace

from tunegen.checkpoints.architectures import attention_heads
from tunegen.checkpoints.layers import ExpertLayers, Found, Refused
from tunegen.checkpoints.settings import Settings
from tunegen.checkpoints.skeleton import Skeleton
from tunegen.checkpoints.stored import Layer
from tunegen.errors import InvalidValue

_JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_KEYS_OR_VALUES = ("v_proj", "k_proj")
_WITH_QUERIES = ("qkv_proj", "wqkv", "Wqkv", "query_key_value", "c_attn", "W_pack")
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "wo", "c_proj")
_ALONG_K = (*_ATTENTION_OUTPUTS, "down_proj", "fc2", "fc_out", "dense_4h_to_h", "w2", "x_proj")
_ALONG_N = (
    *("q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj", "fc1", "fc_in", "c_fc", "w1", "w3"),
    *("dense_h_to_4h", "in_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba"),
    "dt_proj",
)
_WHOLE = ("q_a_proj", "kv_a_proj_with_mqa", "fc1_latent_proj", "fc2_latent_proj", "shared_expert_gate")


class Sharding:
    def __init__(self, config: Settings, skeleton: Skeleton, tp: int) -> None:
        self._skeleton, self._tp = skeleton, tp
        self._heads, self._kv_heads = _heads(config, skeleton)
        if self._heads % tp or (self._kv_heads % tp and tp % self._kv_heads):
            heads = f"{self._heads} attention heads with {self._kv_heads} key-value heads"
            raise InvalidValue(f"tp {tp} cannot share out {heads}")

    def shards(self, layers: Found) -> Found:
        """One device's part of each."""
        shards: Found = {}
        for name, layer in layers.items():
            try:
                if isinstance(layer, Layer):
                    shards[name] = self._layer(name, layer, layers)
                else:
                    shards[name] = self._experts(layer) if isinstance(layer, ExpertLayers) else layer
            except InvalidValue as error:
                shards[name] = Refused(str(error))
        return shards

    def _experts(self, experts: ExpertLayers) -> ExpertLayers:
        """Each device has every expert, at a part of its width."""
        width = experts.mixture.intermediate
        for layer in experts.layers:
            part = self._whole_groups("the experts' width", width, layer)
        return experts._replace(mixture=replace(experts.mixture, intermediate=part))

    def _layer(self, name: str, layer: Layer, layers: Found) -> Layer:
        parent, _, role = name.rpartition(".")
        if self._heads and role in (*_KEYS_OR_VALUES, *_WITH_QUERIES):
            query_heads = self._heads if role in _WITH_QUERIES else 0
            kv_heads = self._kv_heads_of(parent, layers)
            copies = 2 if query_heads else 1
            own = query_heads // self._tp + copies * max(1, kv_heads // self._tp)  # too few heads are repeated
            return layer._replace(n=layer.n // (query_heads + copies * kv_heads) * own)
        if role == "lm_head":
            return layer._replace(n=-(-layer.n // self._tp))
        style = self._style(name, role)
        if "rowwise" in style:
            return layer._replace(k=self._whole_groups("K", layer.k, layer))
        return layer._replace(n=self._part("N", layer.n)) if "colwise" in style else layer

    def _style(self, name: str, role: str) -> str:
        """As vLLM splits layers of this name, or else as the model's own plan does. What that omits stays whole."""
        if role in _WHOLE or ".indexer." in name:
            return "whole"
        if role in (*_ALONG_N, *_ALONG_K):
            return "colwise" if role in _ALONG_N else "rowwise"
        if self._skeleton.failure or not (plan := self._skeleton.model.tp_plan):
            raise InvalidValue("how tensor parallelism splits a layer of this name is not known")
        ending = ".".join("*" if part.isdigit() else part for part in name.split(".")[-2:])
        return next((style for pattern, style in plan.items() if pattern.endswith(f".{ending}")), "whole")

    def _kv_heads_of(self, attention: str, layers: Found) -> int:
        """The shapes outweigh the config, since the number may differ from block to block."""

        def first(roles: tuple[str, ...]) -> Layer | None:
            found = (layers.get(f"{attention}.{role}") for role in roles)
            return next((layer for layer in found if isinstance(layer, Layer)), None)

        output, values, joined = first(_ATTENTION_OUTPUTS), first(_KEYS_OR_VALUES), first(_WITH_QUERIES)
        rows = values.n if values else (joined.n - output.k) // 2 if joined and output else 0
        if output and rows > 0 and rows * self._heads % output.k == 0:
            return rows * self._heads // output.k
        return self._kv_heads

    def _part(self, what: str, size: int) -> int:
        if size % self._tp:
            raise InvalidValue(f"tp {self._tp} does not divide {what} = {size}")
        return size // self._tp

    def _whole_groups(self, what: str, size: int, layer: Layer) -> int:
        part, group = self._part(what, size), layer.scheme.group_size
        if part % group:
            cut = f"which cuts through a group (group size {group})"
            raise InvalidValue(f"tp {self._tp} gives each device {what} = {part}, {cut}")
        return part


def with_joined(layers: Found) -> Found:
    joined: Found = {}
    for parent in dict.fromkeys(module.rpartition(".")[0] for module in layers):
        for name, roles in _JOINED.items():
            parts = [part for role in roles if isinstance(part := layers.get(f"{parent}.{role}"), Layer)]
            if len(parts) == len(roles) and len({(part.k, part.scheme) for part in parts}) == 1:
                rows, bias = sum(part.n for part in parts), any(part.bias for part in parts)
                joined[f"{parent}.{name}"] = parts[0]._replace(n=rows, bias=bias)
    return layers | joined


def _heads(config: Settings, skeleton: Skeleton) -> tuple[int, int]:
    """A config may leave them to transformers' defaults, or call them otherwise. Mamba has none."""
    try:
        return attention_heads(config)
    except InvalidValue:
        if skeleton.failure:
            raise
    heads = getattr(built := skeleton.model.config.get_text_config(), "num_attention_heads", None) or 0
    return heads, getattr(built, "num_key_value_heads", None) or heads
