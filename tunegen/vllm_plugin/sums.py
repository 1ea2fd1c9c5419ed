"""A norm that is given a sum, as in models that vLLM takes from transformers. torch.compile joins the two here.

Left alone, the addition would be an ordinary kernel, and the next layer could not start beside it.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import pattern_matcher as patterns
from torch._inductor.fx_passes.post_grad import pass_patterns

from tunegen.runtime.neighbours import add_rms_norm, rms_norm


@torch.library.custom_op("tunegen_vllm::norm", mutates_args=())
def norm_of_sum(total: Tensor, gain: Tensor, eps: float) -> Tensor:
    return rms_norm(total, gain, eps)


@torch.library.custom_op("tunegen_vllm::add_norm", mutates_args=())
def _add_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, residual, gain, eps)


norm_of_sum.register_fake(lambda total, *_: total.new_empty(total.shape))
_add_norm.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))


def _adds_like_tensors(match: Any) -> bool:
    total, gain, _ = match.output_node().args
    if getattr(total, "target", None) is not torch.ops.aten.add.Tensor or total.kwargs or gain.op != "placeholder":
        return False
    terms = [term.meta["val"] for term in (total, *total.args) if isinstance(term, torch.fx.Node)]
    kinds = {(term.dtype, str(term.shape)) for term in terms}
    return len(terms) == 3 and len(kinds) == 1 and terms[0].is_contiguous()


@patterns.register_graph_pattern(
    patterns.CallFunctionVarArgs(torch.ops.tunegen_vllm.norm.default), _adds_like_tensors, pass_dict=pass_patterns[1]
)
def _join(match: patterns.Match, total: torch.fx.Node, gain: torch.fx.Node, eps: float) -> None:
    norm, graph = match.output_node(), match.graph
    with graph.inserting_before(total):
        both = graph.call_function(torch.ops.tunegen_vllm.add_norm.default, (*total.args, gain, eps))
        both.meta["val"] = (norm.meta["val"], total.meta["val"])
        results = [graph.call_function(operator.getitem, (both, index)) for index in (0, 1)]
    for old, new in zip((norm, total), results, strict=True):
        old.replace_all_uses_with(new, propagate_meta=True)
        graph.erase_node(old)
