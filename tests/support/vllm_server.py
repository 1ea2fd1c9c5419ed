"""The real `vllm serve`, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch

from support.vllm_models import ON_A_GPU, PROMPT, assert_close

_PATIENCE = 300


def complete_over_http(folder, *flags):
    """One completion of the prompt, with its log-probabilities, and the server's log."""
    _add_tokenizer(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--quantization", "tunegen", *flags]
    command += f"--host 127.0.0.1 --port {port} --max-model-len 128 --max-num-seqs 4".split()
    command += f"--kv-cache-memory-bytes {2**25} --gpu-memory-utilization 0.02".split()
    for name, value in ON_A_GPU.items() if torch.cuda.device_count() else ():
        command += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value)]
    body = {"prompt": " ".join(f"w{token}" for token in PROMPT), "max_tokens": 4, "temperature": 0}
    body |= {"prompt_logprobs": 0, "ignore_eos": True}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    log, environment = Path(folder, "server.log"), os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, process_group=0)
    try:
        deadline = time.monotonic() + _PATIENCE
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.2)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_PATIENCE) as response:
            return json.load(response)["choices"][0], log.read_text()
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def assert_completed(choice, model):
    assert len(choice["text"].split()) == 4
    assert_close([next(iter(entry.values()))["logprob"] for entry in choice["prompt_logprobs"][1:]], model.expected())


def _add_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
