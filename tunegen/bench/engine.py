"""One vLLM engine, as a process. Each line of JSON on stdin gets an answer on the descriptor that it is given."""

import json
import os
import sys
import time
from typing import Any

import torch
import vllm

import tunegen.bench.random_weights  # noqa: F401 (it registers a loader, also in any process that vLLM spawns)

SHORT = 8  # tokens. The decode rate is taken from there on, once every prompt has been read.


def main() -> None:
    answers = os.fdopen(int(sys.argv[1]), "w", buffering=1)
    started = time.perf_counter()
    llm = vllm.LLM(**json.loads(sys.stdin.readline()), worker_extension_cls="tunegen.bench.inspection.Inspection")
    ready = {"vllm": vllm.__version__, "startup_s": time.perf_counter() - started}
    print(json.dumps(ready | llm.collective_rpc("inspect_model")[0]), file=answers)
    for line in sys.stdin:
        print(json.dumps(_measure(llm, **json.loads(line))), file=answers)
    os._exit(0)  # vLLM's own shutdown is slow


def _measure(llm: Any, batch: int, prompt: int, steps: int) -> dict[str, Any]:
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    tokens = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(1))
    prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
    seconds = []
    for count in (1, SHORT, SHORT + steps):
        sampling = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        llm.sleep(level=0)  # or the core would start on the first prompts, and chance would set the count of steps
        llm.enqueue(prompts, sampling, use_tqdm=False)
        llm.llm_engine.is_sleeping()  # the core answers once it has every prompt
        started = time.perf_counter()
        llm.wake_up(["scheduling"])
        outputs = llm.wait_for_completion(use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds, "first_tokens": [output.outputs[0].token_ids[0] for output in outputs]}


if __name__ == "__main__":
    main()
