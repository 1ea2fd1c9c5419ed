"""What follows the loading of a model's last layer: its neighbours, its key in vLLM's cache, its kernels, the log."""

import hashlib
import itertools
import re
import shlex
import time
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.logger import init_logger

import tunegen
from tunegen.errors import InvalidValue
from tunegen.files import cache_path
from tunegen.kernels.driver import device_gpu
from tunegen.problems import Problem
from tunegen.runtime.serving import preload
from tunegen.runtime.warming import in_every_bucket
from tunegen.vllm_plugin.neighbours import serve_neighbours
from tunegen.winners.workloads import add_to_workload

_GRAPH_KEY = "tunegen_graph"

logger = init_logger("vllm.tunegen")  # vLLM prints only the loggers under its own


def finish(model: nn.Module, config: VllmConfig, handed_back: Mapping[nn.Module, str], started: float) -> None:
    modules: dict[str, Any] = dict(model.named_modules())
    for reason in dict.fromkeys(handed_back.values()):
        names = _in_short(name for name, module in modules.items() if handed_back.get(module) == reason)
        logger.warning("tunegen leaves %s to vLLM's own kernel: %s", names, reason)

    layers = {name: each for name, each in modules.items() if hasattr(getattr(each, "quant_method", None), "form")}
    neighbours = serve_neighbours(model, config) if layers else {}
    _enter_in_cache_key(
        model, config, [{name: each.quant_method.form for name, each in layers.items()}, list(neighbours)]
    )
    if not layers:
        return
    dtype, device = config.model_config.dtype, next(next(iter(layers.values())).parameters()).device
    problems = [problem for layer in layers.values() for problem in layer.quant_method.problems(layer, dtype)]
    problems += itertools.chain(*neighbours.values())
    choices = preload(in_every_bucket(problems), device.index) if device.type == "cuda" else {}
    counts = len(layers), len(neighbours), len(choices), time.perf_counter() - started
    logger.info("tunegen serves %d layers and %d norms and activations; %d kernels were ready in %.1f s", *counts)
    if untuned := [problem for problem, choice in choices.items() if choice.match != "exact"]:
        _advise(untuned, len({str(problem) for problem in choices}), device.index)


def _in_short(names: Iterable[str]) -> str:
    """The same layer of several blocks, once."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(name)
    return ", ".join(found[0] if len(found) == 1 else f"{pattern} ({len(found)})" for pattern, found in alike.items())


def _enter_in_cache_key(model: nn.Module, config: VllmConfig, graph: object) -> None:
    """vLLM reuses a compiled graph by its config alone, but ours also depends on what was served, and how.

    No choice of kernel is in a graph, so another table needs no other key.
    """
    digest = hashlib.sha256(repr((tunegen.__version__, graph)).encode()).hexdigest()[:16]
    copies = (getattr(module, "vllm_config", None) for module in model.modules())
    for each in {id(each): each for each in (config, *copies) if isinstance(each, VllmConfig)}.values():
        earlier = each.additional_config.get(_GRAPH_KEY, "")  # that of the model which this one drafts for
        each.additional_config = each.additional_config | {_GRAPH_KEY: earlier + digest}


def _advise(untuned: list[Problem], total: int, device: int) -> None:
    names = sorted({str(problem) for problem in untuned})
    path = cache_path() / "workloads" / f"{hashlib.sha256(repr(names).encode()).hexdigest()[:12]}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        add_to_workload(path, untuned, device_gpu(device))
        cure = f"run `tunegen tune --workload {shlex.quote(str(path))}`"
    except (OSError, InvalidValue):
        cure = "serve once with TUNEGEN_WORKLOAD=FILE, then run `tunegen tune --workload FILE`"
    logger.info("%d of tunegen's %d problems are not tuned for this GPU. To gain speed, %s", len(names), total, cure)
