"""What the plugin's tests do with a real vLLM. Each runs in a process of its own, and returns plain data."""

import logging
import os
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from support.vllm_models import ON_A_GPU, PROMPT
from tunegen.runtime import serving

ENGINE = {
    "quantization": "tunegen",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.02,
}
LOG = []


def start(folder, **arguments):
    logging.getLogger("vllm.tunegen").addFilter(lambda record: LOG.append(record.getMessage()) or True)
    arguments = ENGINE | arguments
    if arguments["enforce_eager"]:  # or it would still compile a few small functions
        torch.compiler.set_stance("force_eager")
    return LLM(folder, **arguments, **(ON_A_GPU if torch.cuda.device_count() else {}))


def logprobs(llm, prompts=(PROMPT,)):
    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": each} for each in prompts], sampling)
    return [[next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]] for output in outputs]


def tokens(llm, prompt=PROMPT):
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    return list(llm.generate([{"prompt_token_ids": prompt}], sampling)[0].outputs[0].token_ids)


def ours(model):
    """The modules that run tunegen's code."""
    kinds = {name: type(getattr(module, "quant_method", module)) for name, module in model.named_modules()}
    return sorted(name for name, kind in kinds.items() if kind.__module__.startswith("tunegen."))


def activations(model):
    """Those of the served layers' problems."""
    layers = [model.get_submodule(name) for name in ours(model) if name.endswith("_proj")]
    problems = [problem for layer in layers for problem in layer.quant_method.problems(layer, torch.float16)]
    return {problem.fields.get("activations") for problem in problems}


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_parameters()}


def loose_tensors(model):
    """Those that a served layer or its method holds outside its parameters, and that sleep would therefore lose."""
    layers = [model.get_submodule(name) for name in ours(model) if name.endswith("_proj")]
    holders = [*layers, *(layer.quant_method for layer in layers)]
    return [name for holder in holders for name, value in vars(holder).items() if isinstance(value, torch.Tensor)]


def latent_input_types(model):
    """What latent attention would cast its input to before such a layer. None is as it is."""
    from vllm.model_executor.layers.attention import mla_attention

    layers = [model.get_submodule(name) for name in ours(model) if name.endswith("_proj")]
    return {mla_attention._get_kv_b_proj_input_dtype(layer, False) for layer in layers}


def dense_weights(model):
    """What each served layer makes of an identity matrix, as latent attention asks it."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    layers = {name: model.get_submodule(name) for name in ours(model) if name.endswith("_proj")}
    return {name: get_and_maybe_dequant_weights(layer, torch.float16).cpu().numpy() for name, layer in layers.items()}


def serve(folder, prompts=(PROMPT,), ask=(), **arguments):
    """`ask` names functions of the model, of which each rank's answer is returned."""
    llm = start(folder, **arguments)
    loaded = len(serving._loaded)
    answers = {name: llm.apply_model(globals()[name]) for name in ("ours", *ask)}
    result = SimpleNamespace(logprobs=logprobs(llm, prompts), tokens=tokens(llm, prompts[0]), log=LOG, **answers)
    result.kernels_at_start, result.kernels_at_end = loaded, len(serving._loaded)
    llm.llm_engine.engine_core.shutdown()
    return result


def serve_compiled(folder, environment=(), **arguments):
    """Which of tunegen's ops the compiled graph runs, and whether it came from the cache."""
    from vllm.compilation.counter import compilation_counter

    os.environ.update(environment)
    llm = start(folder, enforce_eager=False, **arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = logprobs(llm)
    calls = {event.key: event.count for event in profile.key_averages() if event.key.startswith("tunegen")}
    return SimpleNamespace(logprobs=found, calls=calls, compiled=compilation_counter.num_backend_compilations > 0)


def serve_with_adapter(folder, adapter, **arguments):
    """The log-probabilities of the next token, in one batch without the adapter and with it."""
    # On a CPU, a request with no adapter gets the last slot, which must therefore stay empty.
    llm = start(folder, enable_lora=True, max_loras=2, max_lora_rank=8, max_logprobs=256, **arguments)
    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=256, detokenize=False)
    adapters = [None, LoRARequest("adapter", 1, adapter)]
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * 2, sampling, lora_request=adapters)
    found = [[output.outputs[0].logprobs[0][token].logprob for token in range(256)] for output in outputs]
    return found, llm.apply_model(ours)[0]


def reload(folders, environment=(), **arguments):
    """Start on the first checkpoint and reload each of the others."""
    os.environ.update(environment)
    llm, states = start(folders[0], **arguments), []
    for index, folder in enumerate(folders):
        if index:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        states.append((logprobs(llm)[0], llm.apply_model(addresses)[0]))
    return states


def sleep_and_wake(folder, other):
    """With graphs. Gives the tokens after each wake, those of another checkpoint, and the share that sleep frees."""
    from vllm.device_allocator.cumem import CuMemAllocator

    # vLLM checks that the GPU has more room after a sleep, which a large cache ensures beside other processes.
    llm = start(folder, enforce_eager=False, enable_sleep_mode=True, kv_cache_memory_bytes=2**33)
    woken = [tokens(llm)]
    for level in (1, 2, 1, 2):
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        woken.append(tokens(llm))
    llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
    pool = [range(at, at + data.handle[1]) for at, data in CuMemAllocator.get_instance().pointer_to_data.items()]
    (held,) = llm.apply_model(addresses)
    freed = sum(any(address in block for block in pool) for address in held.values()) / len(held)
    return woken, logprobs(llm)[0], freed


def start_as_on_a_gpu(folder, **arguments):
    """The end of loading, with a fake driver and no compiler. Gives the log, and the code of each kernel loaded."""
    from support.fake_cuda import fake_cuda
    from tunegen.kernels.compiler import Binary
    from tunegen.runtime import choosing
    from tunegen.vllm_plugin import startup
    from tunegen.winners.catalog import CATALOG

    finish, sources = startup.finish, set()

    def finish_on_a_gpu(*arguments):
        with fake_cuda(CATALOG.resolve_gpu("H100")):
            finish(*arguments)

    def compile_nothing(kernel, arch):
        sources.add(kernel.source)
        return Binary(b"", kernel.launch)

    with (
        mock.patch.object(startup, "finish", finish_on_a_gpu),
        mock.patch.object(choosing, "cached_binary", compile_nothing),
    ):
        start(folder, **arguments)
    return LOG, sources


def hand_back_experts(folder, **arguments):
    """The log, and the parameters that vLLM's own method is given. Its kernels cannot run here, so it stops there."""
    from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod

    stop = mock.patch("torch.nn.Module.eval", side_effect=InterruptedError)  # the loader's last step
    with (
        mock.patch.object(AutoGPTQMoEMethod, "process_weights_after_loading") as stock,
        stop,
        suppress(InterruptedError),
    ):
        start(folder, **arguments)
    return LOG, {name for name, _ in stock.call_args.args[0].named_parameters()}
