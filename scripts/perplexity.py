"""What rounding x to 8 bits costs a model, beside what rounding its weights to int4 does.

python scripts/perplexity.py TEXT_FILE [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 4096]

It runs on the CPU, which rounds x to the same codes as the kernels do, and in every call.
"""

import argparse
import copy
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunegen

WINDOW = 512  # tokens that are read together


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()

    text = " ".join(options.text.read_text().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids[: options.tokens])
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    models = {"dense": dense}
    for activations in (None, "fp8", "int8"):
        name = f"int4, {activations or '16-bit'} x"
        models[name] = tunegen.quantize_model(copy.deepcopy(dense), zero_point=True, activations=activations)

    surprise, divergence, count = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0), 0
    for window in tokens.split(WINDOW):
        count += len(window) - 1
        for name, model in models.items():
            logprobs = model(window[None]).logits[0, :-1].log_softmax(-1)
            if model is dense:
                truth = logprobs
            surprise[name] -= float(logprobs.gather(1, window[1:, None]).sum())
            divergence[name] += float((truth.exp() * (truth - logprobs)).sum())
    print(f"{count} tokens: perplexity, and KL divergence from the dense model in nats a token")
    for name in models:
        print(f"{name:16} {math.exp(surprise[name] / count):8.2f} {divergence[name] / count:8.3f}")


if __name__ == "__main__":
    main()
