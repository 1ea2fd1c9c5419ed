"""The worker of `vllm_on_cpu`, and the ops that it runs in plain torch."""

import torch
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.platforms import PlatformEnum
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """Naming it makes each worker process import this file."""

    def __init__(self, vllm_config, *arguments, **options):
        super().__init__(vllm_config, *arguments, **options)
        if vllm_config.model_config.enforce_eager:  # it would still compile its sampler, which takes longer than a test
            torch.compiler.set_stance("force_eager")


def _op(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    size, slots = key_cache.shape[2], slots[slots >= 0]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    window, sinks = options["sliding_window"], options["s_aux"]
    for blocks, length, start, end in zip(block_table, seq_lens, query_start_loc, query_start_loc[1:], strict=False):
        q = query[start:end].transpose(0, 1).float()
        k, v = (cache[blocks.long()].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        k, v = (each.float().repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores = (q @ k.mT * scale).masked_fill((age < 0) | (age >= window) & (window > 0), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, q.shape[1], 1)], -1)
        output[start:end] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def _requests(indices, starts):
    """Each request's place in the batch, its row in the runner's tables, and its tokens."""
    return [(i, row, slice(starts[i], starts[i + 1])) for i, row in enumerate(indices.tolist())]


@_op
def gather_block_table_cpu(table, output, indices, *_):
    output[: len(indices)] = table[indices]


@_op
def compute_slot_mapping_cpu(table, slots, indices, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for _, row, span in _requests(indices, starts):
        slots[span] = table[row, positions[span] // size] * size + positions[span] % size


@_op
def prepare_prefill_inputs_cpu(input_ids, next_tokens, indices, starts, tokens, prompt_lengths, computed):
    for _, row, span in _requests(indices, starts):
        input_ids[span] = tokens[row, computed[row] :][: span.stop - span.start]


@_op
def get_prompt_logprobs_token_ids_cpu(count, starts, indices, computed, tokens):
    following = [tokens[row, computed[row] + 1 :][: s.stop - s.start] for _, row, s in _requests(indices, starts)]
    return torch.cat(following).long()


@_op
def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
    for i, row, span in _requests(indices, starts):
        lengths[i] = computed[row] + span.stop - span.start
        positions[span] = torch.arange(computed[row], lengths[i])


@_op
def combine_sampled_and_draft_tokens_cpu(input_ids, indices, last_sampled, starts, lengths, prompt_lengths, *_):
    for i, row, span in _requests(indices, starts):
        if lengths[i] > prompt_lengths[row]:
            input_ids[span] = last_sampled[row]
    return starts[1 : len(indices) + 1].long() - 1


@_op
def post_update_cpu(indices, computed, last_sampled, counts, sampled, kept, rejected, starts, tokens, lengths):
    for i, row, span in _requests(indices, starts):
        computed[row] += span.stop - span.start
        if kept[i]:
            tokens[row, lengths[row]] = last_sampled[row] = sampled[i, 0]
            lengths[row] += 1


@_op
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@_op
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    """0.26's."""
    compute_slot_mapping_cpu(table, slots, torch.arange(len(starts) - 1), starts, positions, size, True, -1)


def _route(score):
    def route(shares, ids, sources, logits, renormalize, bias=None, *_):
        scores = score(logits.float())
        ids[:] = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
        shares[:] = scores.gather(1, ids.long())
        shares /= shares.sum(1, keepdim=True) if renormalize else 1

    return route


class StockKernel(linear.MPLinearKernel):
    """Stands in for Marlin where a layer is vLLM's. It computes symmetric GPTQ, and lets any other be built."""

    get_min_capability = classmethod(lambda cls: 0)
    can_implement = is_supported = classmethod(lambda cls, *_: (True, None))

    def process_weights_after_loading(self, layer):
        bits, zero = self.config.weight_type.size_bits, self.config.weight_type.bias
        codes = (layer.qweight[:, None] >> torch.arange(0, 32, bits)[:, None] & 2**bits - 1).flatten(0, 1)
        layer.dense = (codes - zero) * layer.scales.repeat_interleave(len(codes) // len(layer.scales), 0)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.dense.T, bias)


linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [StockKernel]
for kernels, marlin in (
    (linear._POSSIBLE_NVFP4_KERNELS, linear.MarlinNvFp4LinearKernel),
    (linear._POSSIBLE_MXFP4_KERNELS, linear.MarlinMxFp4LinearKernel),
):
    kernels[PlatformEnum.CPU], marlin.is_supported = [marlin], StockKernel.is_supported
FixFunctionalizationPass.__call__ = lambda self, graph: None  # it rewrites only the ops that are lacking
FusedMoEExperts.is_supported_config = staticmethod(lambda *_, **__: (True, None))  # so that any can be built
torch.ops._moe_C.topk_softmax, torch.ops._moe_C.topk_sigmoid = _route(lambda x: x.softmax(1)), _route(torch.sigmoid)
auto_gptq.verify_marlin_supported = torch.ops._C.apply_logit_bias_cpu = lambda *_, **__: None
AutoAWQConfig.get_min_capability = classmethod(lambda cls: -1)
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.ops.cpu_attn_reshape_and_cache = _store
cpu_attn.ops.cpu_attention_with_kv_cache = _attend
cpu_attn._get_attn_isa = lambda *_: "vec"
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None  # looked up, and never called
torch.cpu._is_amx_tile_supported = lambda: False  # or dense layers would go to a compiled op
