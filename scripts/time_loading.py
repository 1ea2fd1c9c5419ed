"""Time `load_model` beside reading the same file with safetensors, on a random 4-bit model of Llama-3.1-8B's shape.

python scripts/time_loading.py [--kind gptq|awq] [--blocks 32] [--device cuda]

The file is written to a temporary folder first, so both read it from the page cache.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import tunegen

HIDDEN, INTERMEDIATE, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 128256, 128
SHAPES = {f"self_attn.{role}_proj": (KEYS if role in "kv" else HIDDEN, HIDDEN) for role in "qkvo"}
SHAPES |= {f"mlp.{role}_proj": (INTERMEDIATE, HIDDEN) for role in ("gate", "up")}
SHAPES["mlp.down_proj"] = (HIDDEN, INTERMEDIATE)


def random_layer(kind: str, n: int, k: int) -> dict[str, torch.Tensor]:
    words = torch.randint(-(2**31), 2**31, (k, n // 8) if kind == "awq" else (k // 8, n), dtype=torch.int32)
    zeros = torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32)
    layer = {"qweight": words, "qzeros": zeros, "scales": (torch.rand(k // GROUP, n) / 256).half()}
    return layer if kind == "awq" else layer | {"g_idx": torch.arange(k, dtype=torch.int32) // GROUP}


def write_model(folder: Path, kind: str, blocks: int) -> None:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCABULARY}
    config = {"model_type": "llama", "num_hidden_layers": blocks, "num_key_value_heads": 8, "dtype": "float16", **sizes}
    config["quantization_config"] = {"quant_method": kind, "bits": 4, "group_size": GROUP, "sym": kind == "gptq"}
    (folder / "config.json").write_text(json.dumps(config))
    block = {f"{name}.weight": torch.ones(HIDDEN).half() for name in ("input_layernorm", "post_attention_layernorm")}
    for name, shape in SHAPES.items():
        block |= {f"{name}.{key}": tensor for key, tensor in random_layer(kind, *shape).items()}
    for index in range(blocks):
        save_file(
            {f"model.layers.{index}.{key}": value for key, value in block.items()}, folder / f"{index}.safetensors"
        )
    table = torch.full((VOCABULARY, HIDDEN), 0.01, dtype=torch.float16)
    save_file({"model.embed_tokens.weight": table, "model.norm.weight": table[0] * 100}, folder / "first.safetensors")
    save_file({"lm_head.weight": table}, folder / "last.safetensors")


def measure(what: str, load: Callable[[], Any], on_gpu: bool) -> None:
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    loaded = load()
    if on_gpu:
        torch.cuda.synchronize()
    line = f"{what:<20}{time.perf_counter() - start:6.2f} s"
    if on_gpu:
        held, peak = torch.cuda.memory_allocated() / 2**20, torch.cuda.max_memory_allocated() / 2**20
        line += f"   holds {held:.0f} MiB; the peak was {peak - held:.0f} MiB more"
    print(line, flush=True)
    del loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", choices=["gptq", "awq"], default="gptq")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    on_gpu = torch.empty(1, device=options.device).is_cuda  # neither is charged for starting CUDA
    transformers.logging.disable_progress_bar()
    print(f"{options.kind}; the largest dense layer is {2 * HIDDEN * INTERMEDIATE / 2**20:.0f} MiB")
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), options.kind, options.blocks)
        measure("imports", lambda: (tunegen.TunegenConfig, transformers.LlamaForCausalLM), on_gpu=False)
        for turn in ("", ", again"):
            files = folder.glob("*.safetensors")
            measure(f"safetensors{turn}", lambda files=files: [load_file(f, options.device) for f in files], on_gpu)
            measure(f"load_model{turn}", lambda: tunegen.load_model(folder, options.device), on_gpu)


if __name__ == "__main__":
    main()
