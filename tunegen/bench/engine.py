"""One vLLM engine, as a process of its own. It answers each line of JSON on stdin with one on stdout."""

import json
import os
import sys
import time
from typing import Any

SHORT = 8  # tokens. The decode rate is taken from there on, once every prompt has been read.


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to stdout

    import vllm

    import tunegen.bench.random_weights  # noqa: F401 (it registers a loader)

    started = time.perf_counter()
    llm = vllm.LLM(**json.loads(sys.stdin.readline()))
    ready = {"vllm": vllm.__version__, "startup_s": time.perf_counter() - started} | llm.apply_model(_inspect)[0]
    print(json.dumps(ready), file=answers)
    for line in sys.stdin:
        print(json.dumps(_measure(llm, **json.loads(line))), file=answers)
    os._exit(0)  # vLLM's own shutdown is slow


def _inspect(model: Any) -> dict[str, Any]:
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return {
        "kernels": sorted(set(filter(None, map(_kernel_of, model.modules())))),
        "weight_bytes": sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()),
    }


def _kernel_of(layer: Any) -> str | None:
    method = getattr(layer, "quant_method", None)
    if type(method).__module__.startswith("tunegen."):
        return "tunegen"
    kernel = getattr(method, "kernel", None) or getattr(getattr(layer, "scheme", None), "kernel", None)
    kind = type(kernel) if kernel else getattr(method, "experts_cls", None)
    return kind.__name__ if kind else None


def _measure(llm: Any, batch: int, prompt: int, steps: int) -> dict[str, Any]:
    import torch
    from vllm import SamplingParams

    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    tokens = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(1))
    prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
    seconds = []
    for count in (1, SHORT, SHORT + steps):
        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        started = time.perf_counter()
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds, "first_tokens": [output.outputs[0].token_ids[0] for output in outputs]}


if __name__ == "__main__":
    main()
