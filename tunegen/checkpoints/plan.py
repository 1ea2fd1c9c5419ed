"""The problems that serving a model poses."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunegen.checkpoints.folder import OWN_METHOD, Checkpoint, open_checkpoint
from tunegen.checkpoints.layers import ExpertLayers, Found, Refused, declared_layers, rounded_layers, stored_layers
from tunegen.checkpoints.roundable import read_skip
from tunegen.checkpoints.schemes import Scheme
from tunegen.checkpoints.sharding import Sharding, with_joined
from tunegen.checkpoints.skeleton import Skeleton
from tunegen.checkpoints.stored import Layer, Packed, common_format
from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.ops import built_in, get_op
from tunegen.ops.products import allowing
from tunegen.ops.w4a8 import ACTIVATIONS
from tunegen.problems import OneOf, Problem, Size
from tunegen.weights.formats import FORMATS

_ROUNDING = ("format", "group_size", "zero_point")


@dataclass(frozen=True)
class Plan:
    problems: list[Problem]  # each distinct layer, at the top of every bucket of M
    notes: list[str]  # which layers those are, and why any others are not served
    layers: dict[str, Problem]  # by module, joined ones too: its problem at M = 1, with its variants
    declared: dict[str, Problem]  # the same, where vLLM poses another because the checkpoint declares activations


def plan_model(source: StrPath, tp: int = 1, activations: str | None = None, **flags: Any) -> Plan:
    """Plan a folder or a Hub model, as each of `tp` tensor-parallel devices meets it.

    `flags` are format, group_size, zero_point and dtype, or None. All but dtype are for a plain model.
    `activations` is as in `load_model`.
    """
    tp, checkpoint = Size(most=1024).read("tp", tp), open_checkpoint(source)
    flags = {name: value for name, value in flags.items() if value is not None}
    dtype = str(OneOf("bfloat16", "float16").read("dtype", flags.pop("dtype", checkpoint.dtype)))
    activations, wanted = _activations(checkpoint, activations), _rounding(flags)
    skeleton = Skeleton(checkpoint, dtype)
    sharding = Sharding(checkpoint.text_config, skeleton, tp) if tp > 1 else None  # it refuses before the slow part
    found, origin = _find(checkpoint, skeleton, flags)
    if sharding:
        found, origin = sharding.shards(found), f"{origin}, on each of {tp} devices"

    every = with_joined(found)
    outcomes = _outcomes(every, dtype, activations)
    layers = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Problem)}
    declared = _declared(layers, every)
    distinct = list(dict.fromkeys(map(Problem.without_variants, dict.fromkeys([*layers.values(), *declared.values()]))))
    _check_flags(checkpoint, flags, wanted, distinct)
    if activations and not any("activations" in problem.fields for problem in distinct):
        origin += ", and no kernel rounds x for any of them"
    problems = [problem.replace(m=m) for problem in distinct for m in problem.op.buckets]
    notes = [f"{checkpoint.name} {origin}:", *_notes([*outcomes.items(), *declared.items()], found)]
    return Plan(problems, notes, layers, declared)


def _activations(checkpoint: Checkpoint, asked: str | None) -> str | None:
    if asked is None and checkpoint.is_own:
        asked = checkpoint.stated_quantization.values.get("activations")
    return None if asked is None else str(OneOf(*ACTIVATIONS).read("activations", asked))


def _declared(layers: Mapping[str, Problem], found: Found) -> dict[str, Problem]:
    """vLLM follows the checkpoint where the user asks for nothing. `load_model` does not."""
    posed = {
        name: allowing(layer.scheme.activations, problem)
        for name, problem in layers.items()
        if isinstance(layer := found[name], Layer)
    }
    return {name: problem for name, problem in posed.items() if problem != layers[name]}


def _find(checkpoint: Checkpoint, skeleton: Skeleton, flags: Mapping[str, Any]) -> tuple[Found, str]:
    """The layers, and what they were found from."""
    own = checkpoint.stated_quantization.values if checkpoint.is_own else {}
    if packed := Packed(checkpoint):
        return stored_layers(checkpoint, packed, skeleton), "has these layers, from the safetensors headers"
    if checkpoint.quantization is None:
        scheme = _rounding({name: own[name] for name in _ROUNDING if name in own} or flags)
        found = rounded_layers(checkpoint, skeleton, scheme, read_skip(own.get("skip")))
        kind, origin = "linear", "is not quantized; its layers as quantize_model would round them"
    else:
        found = {} if checkpoint.modules else declared_layers(checkpoint, skeleton, checkpoint.quantization)
        kind, origin = "quantized", "has these layers, from config.json"
    if not found:
        raise InvalidValue(f"{checkpoint.name} has no {kind} layer to tune")
    return found, origin


def _rounding(flags: Mapping[str, Any]) -> Scheme:
    format = FORMATS[str(OneOf(*FORMATS).read("format", flags.get("format", "int4")))]
    wanted = get_op(built_in(format.op)).problem(m=1, n=1, k=1, **flags)
    return Scheme(OWN_METHOD, wanted.format, wanted.group_size, wanted.zero_point)


def _check_flags(checkpoint: Checkpoint, flags: Mapping[str, Any], wanted: Scheme, problems: list[Problem]) -> None:
    for name, value in flags.items():
        if problems and getattr(wanted, name) not in (stored := {problem.fields[name] for problem in problems}):
            found = " and ".join(sorted(map(str, stored)))
            raise InvalidValue(f"{checkpoint.name} is quantized with {name} {found}, not {value}; leave it out")


def _outcomes(found: Found, dtype: str, activations: str | None) -> dict[str, Problem | Refused]:
    def outcome(layer: Layer | ExpertLayers | Refused) -> Problem | Refused:
        try:
            if isinstance(layer, ExpertLayers):
                return _experts_problem(layer, dtype)
            return allowing(activations, _layer_problem(layer, dtype)) if isinstance(layer, Layer) else layer
        except InvalidValue as error:
            return Refused(str(error))

    distinct = {layer: outcome(layer) for layer in set(found.values())}
    return {name: distinct[layer] for name, layer in found.items()}


def _layer_problem(layer: Layer, dtype: str) -> Problem:
    op = get_op(built_in(FORMATS[layer.scheme.format].op))
    variants = {"bias": layer.bias, "scale_type": layer.scale_type, "reordered": layer.scheme.needs_group_index}
    return op.problem(m=1, n=layer.n, k=layer.k, dtype=dtype, **layer.format_fields, **variants)


def _experts_problem(experts: ExpertLayers, dtype: str) -> Problem:
    mixture, top_k, layers = experts
    scale_type, *others = {layer.scale_type for layer in layers}
    fields: dict[str, Any] = common_format(layers)
    fields |= {"top_k": 1 if mixture.weighs_input else top_k, "dtype": dtype}
    fields |= {"bias": mixture.biased, "scale_type": "float32" if others else scale_type}
    return mixture.problem(**fields, reordered=any(layer.scheme.needs_group_index for layer in layers))


def _notes(outcomes: Iterable[tuple[str, Problem | Refused]], separate: Container[str]) -> Iterator[str]:
    """A line for each distinct problem, then one for each reason."""
    served: dict[str, dict[str, None]] = {}
    refused: dict[str, dict[str, None]] = {}
    for module, outcome in outcomes:
        in_block = re.sub(r"\.\d+\.", ".*.", re.sub(r"^.*?\.\d+\.", "", module))
        lines, key = (refused, outcome.reason) if isinstance(outcome, Refused) else (served, _described(outcome))
        lines.setdefault(key, {})[in_block if module in separate else f"{in_block} (joined)"] = None
    yield from (f"{problem}: {', '.join(modules)}" for problem, modules in served.items())
    yield from (f"not served: {', '.join(modules)}: {reason}" for reason, modules in refused.items())


def _described(problem: Problem) -> str:
    kind = " ".join(str(problem).split()[2:])
    if "experts" in problem.fields:
        return f"{problem.top_k} of {problem.experts} experts, {problem.intermediate} x {problem.hidden} {kind}"
    return f"{problem.n} x {problem.k} {kind}"
