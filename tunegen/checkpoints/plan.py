"""The problems that serving a model poses."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunegen.checkpoints.architectures import attention_heads
from tunegen.checkpoints.folder import Checkpoint
from tunegen.checkpoints.layers import Layer, find_layers, holds_quantized
from tunegen.checkpoints.schemes import Scheme
from tunegen.checkpoints.settings import Settings
from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.ops import get_op
from tunegen.problems import Problem, Size

_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_SPLIT_ALONG_N = ("q_proj", "gate_proj", "up_proj", "gate_up_proj", "fc1", "fc_in", "c_fc", "dense_h_to_4h", "w1", "w3")
_SPLIT_ALONG_K = ("o_proj", "out_proj", "dense", "wo", "down_proj", "fc2", "fc_out", "c_proj", "dense_4h_to_h", "w2")


@dataclass(frozen=True)
class Plan:
    problems: list[Problem]  # each distinct layer, at the top of every bucket of M
    notes: list[str]  # which layers those are, and why any others are not served


def plan_model(source: StrPath, tp: int = 1, **flags: Any) -> Plan:
    """Plan a folder or a Hub model, as each of `tp` tensor-parallel devices meets it.

    `flags` are format, group_size, zero_point and dtype, or None. All but dtype are for a plain model.
    """
    op, tp = get_op("w4a16"), Size(most=1024).read("tp", tp)
    checkpoint = Checkpoint(source)
    dtype = flags.pop("dtype", None) or checkpoint.dtype
    wanted = op.problem(m=1, n=1, k=1, dtype=dtype, **flags)
    is_plain = checkpoint.quantization is None and not any(map(holds_quantized, checkpoint.modules.values()))
    rounding = Scheme("tunegen", wanted.format, wanted.group_size, wanted.zero_point) if is_plain else None
    layers = find_layers(checkpoint, rounding)
    if not layers:
        raise InvalidValue(f"{checkpoint.name} has no {'linear' if is_plain else 'quantized'} layer to tune")
    if tp > 1:
        _check_heads(checkpoint.text_config, tp)

    outcomes: dict[str, Problem | str] = {}
    for module, shard in _with_joined(_shards(layers, checkpoint.text_config, tp)):
        try:
            outcomes[module] = shard if isinstance(shard, str) else _problem(shard, dtype)
        except InvalidValue as error:
            outcomes[module] = str(error)
    distinct = list(dict.fromkeys(outcome for outcome in outcomes.values() if isinstance(outcome, Problem)))
    for name in (name for name, value in flags.items() if value is not None and distinct):
        if wanted.fields[name] not in (stored := {problem.fields[name] for problem in distinct}):
            found = " and ".join(sorted(map(str, stored)))
            raise InvalidValue(f"{checkpoint.name} is quantized with {name} {found}, not {flags[name]}; leave it out")
    notes = [_origin(checkpoint, is_plain, tp), *_notes(outcomes)]
    return Plan([problem.replace(m=m) for problem in distinct for m in op.buckets], notes)


def _problem(layer: Layer, dtype: object) -> Problem:
    n, k, scheme = layer
    fields = {"format": scheme.format, "group_size": scheme.kernel_group_size(k), "zero_point": scheme.zero_point}
    return get_op("w4a16").problem(m=1, n=n, k=k, dtype=dtype, **fields)


def _check_heads(config: Settings, tp: int) -> None:
    heads, kv_heads = attention_heads(config)
    if heads % tp or max(kv_heads, tp) % min(kv_heads, tp):
        raise InvalidValue(f"tp {tp} cannot share out {heads} attention heads with {kv_heads} key-value heads")


def _shards(layers: Mapping[str, Layer | str], config: Settings, tp: int) -> dict[str, Layer | str]:
    return {
        module: layer if tp == 1 or isinstance(layer, str) else _shard(module.rpartition(".")[2], layer, config, tp)
        for module, layer in layers.items()
    }


def _shard(role: str, layer: Layer, config: Settings, tp: int) -> Layer | str:
    """One device's part of a layer, or why there is none."""
    n, k, scheme = layer
    heads, kv_heads = attention_heads(config)
    own_kv_heads = max(1, kv_heads // tp)  # devices repeat the heads that there are too few of
    if role in ("k_proj", "v_proj"):
        return layer._replace(n=n // kv_heads * own_kv_heads)
    if role in ("qkv_proj", "wqkv"):
        return layer._replace(n=n // (heads + 2 * kv_heads) * (heads // tp + 2 * own_kv_heads))
    if role == "lm_head":
        return layer._replace(n=-(-n // tp))
    if role in _SPLIT_ALONG_N:
        return f"tp {tp} does not divide N = {n}" if n % tp else layer._replace(n=n // tp)
    if role not in _SPLIT_ALONG_K:
        return "how tensor parallelism splits a layer of this name is not known"
    if k % tp:
        return f"tp {tp} does not divide K = {k}"
    if k // tp % scheme.group_size:
        return f"tp {tp} gives each device K = {k // tp}, which cuts through a group (group size {scheme.group_size})"
    return layer._replace(k=k // tp)


def _with_joined(layers: Mapping[str, Layer | str]) -> Iterator[tuple[str, Layer | str]]:
    """The layers, and those that a server makes by joining the ones with the same input."""
    yield from layers.items()
    for parent in dict.fromkeys(module.rpartition(".")[0] for module in layers):
        for joined, roles in _JOINED.items():
            parts = [part for role in roles if isinstance(part := layers.get(f"{parent}.{role}"), Layer)]
            if len(parts) == len(roles) and len({(part.k, part.scheme) for part in parts}) == 1:
                yield f"{parent}.{joined} (joined)", parts[0]._replace(n=sum(part.n for part in parts))


def _origin(checkpoint: Checkpoint, is_plain: bool, tp: int) -> str:
    source = "the safetensors headers" if checkpoint.modules else "config.json"
    kind = "is not quantized; its layers as quantize_model would round them" if is_plain else "has these layers"
    return f"{checkpoint.name} {kind}, from {source}" + (f", on each of {tp} devices:" if tp > 1 else ":")


def _notes(outcomes: Mapping[str, Problem | str]) -> Iterator[str]:
    """A line for each distinct problem, then one for each reason."""
    names: dict[Problem | str, dict[str, None]] = {}
    for module, outcome in outcomes.items():
        in_block = re.sub(r"^.*?\.\d+\.", "", module)
        names.setdefault(outcome, {})[re.sub(r"\.\d+\.", ".*.", in_block)] = None
    for outcome in sorted(names, key=lambda outcome: isinstance(outcome, str)):
        if isinstance(outcome, str):
            yield f"not served: {', '.join(names[outcome])}: {outcome}"
        else:
            kind = " ".join(str(outcome).split()[2:])
            yield f"{outcome.n} x {outcome.k} {kind}: {', '.join(names[outcome])}"
