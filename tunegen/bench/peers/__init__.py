"""Other libraries' kernels for the same problems. Each library is imported only when it is timed."""

from functools import partial

import torch

from tunegen.bench.comparison import DENSE
from tunegen.bench.peers import dense, humming, vllm
from tunegen.bench.peers.basics import Peer, Unsupported
from tunegen.bench.routing import Routing
from tunegen.problems import Problem

__all__ = ["Unsupported", "peers_of"]


def peers_of(p: Problem, routing: Routing = "even") -> dict[str, Peer]:
    by_humming: dict[str, Peer] = {"humming": humming.linear, "humming_pdl": partial(humming.linear, dependent=True)}
    if p.op.name == "w4a16":
        others = {"marlin": vllm.marlin, "machete": vllm.machete, "gemlite": dense.gemlite, "tinygemm": dense.tinygemm}
        return {**by_humming, **others, DENSE: dense.linear}
    if p.op.name == "w8a16":
        return {**by_humming, DENSE: dense.linear}
    if p.op.name == "w4a8":
        return {**by_humming, "cutlass_w4a8": vllm.cutlass_w4a8, "_scaled_mm": dense.fp8_linear, DENSE: dense.linear}
    if p.op.name == "moe":
        return {
            "humming": partial(humming.experts, routing=routing),
            "humming_pdl": partial(humming.experts, routing=routing, dependent=True),
            "humming_grouped": partial(humming.experts, routing=routing, dependent=True, grouped=True),
            "marlin": partial(vllm.marlin_experts, routing=routing),
            "openai_triton": partial(vllm.openai_experts, routing=routing),
        }
    if p.op.name == "mm":
        in_format = {"int8": {"_int_mm": dense.int_mm}, "int4": {"_int_mm": dense.int_mm}}
        in_format["fp8"] = {"_scaled_mm": dense.scaled_mm}
        return {**in_format.get(p.format, {}), DENSE: partial(dense.product, multiply=torch.mm, dtype=torch.bfloat16)}
    return {}
