"""Time each reader of users' files at a usual size and at ten times that, for docs/limits.md. Needs no GPU."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tunegen.files import SHIPPED_TABLES

REPLAY = "--seeds 1 --budget 20 --sampler tunegen"


def configs(count):
    points = itertools.islice(itertools.product([1, 2, 16, 128], repeat=12), count)
    return (dict(zip("ABCDEFGHIJKL", point, strict=True)) for point in points)


def sweep(count):
    rows = (f"{','.join(map(str, config.values()))},5.{i},6.{i}\n" for i, config in enumerate(configs(count)))
    Path("sweep.csv").write_text(",".join("ABCDEFGHIJKL") + ",chained_us,spaced_us\n" + "".join(rows))
    return f"replay sweep.csv {REPLAY}"


def kernel_tuner_cache(count):
    with Path("cache.json").open("w") as file:
        file.write(f'{{"tune_params_keys": {json.dumps(list("ABCDEFGHIJKL"))}, "cache": {{')
        for i, config in enumerate(configs(count)):
            file.write(f'"{i}": {json.dumps(config | {"time": 1 + i, "times": [1 / 3] * 32})},\n')
    return f"replay cache.json {REPLAY}"


def table(count):
    shipped = json.loads((SHIPPED_TABLES / "h100.json").read_text())
    rows = enumerate(itertools.islice(itertools.cycle(shipped["entries"]), count))
    entries = [row | {"gpu": row["gpu"] | {"name": f"GPU {i // len(shipped['entries'])}"}} for i, row in rows]
    Path("table.json").write_text(json.dumps(shipped | {"entries": entries}))
    return f"merge table.json --db {count}.db"


def database(count):
    """The one that `table` has filled."""
    return f"lookup --shape 3x1000x1024 --gpu H100 --db {count}.db"


def workload(count):
    lines = ({"version": 1, "op": "w4a16", "problem": {"m": 1, "n": 4096 + 64 * i, "k": 4096}} for i in range(count))
    Path("workload.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return "tune --workload workload.jsonl --dry-run"


def model(count):
    ignored = [f"model.layers.{i}.self_attn.o_proj" for i in range(count)]
    quantization = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ignored}
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": count}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization, **sizes}))
    return "tune --model . --dry-run"


def space(count):
    """A new folder has 16 configs, and each added knob makes ten times as many."""
    run(f"new op_{count}")
    with Path(f"op_{count}/op_{count}.toml").open("a") as file:
        file.writelines(f"\n[knobs.K{i}]\nvalues = {list(range(10))}\n" for i in range(len(str(count // 16)) - 1))
    return f"tune --from op_{count} --op op_{count} --shape 256x4096 --dry-run"


def run(command):
    """CPU seconds of the command and its workers, and the megabytes of the largest of them."""
    arguments = [sys.executable, "-m", "tunegen", *command.split()]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tunegen {command} failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss // 1024} MB"


USUAL = {sweep: 3000, kernel_tuner_cache: 20_000, table: 1000, database: 1000, workload: 200, model: 80, space: 160_000}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(TUNEGEN_DB="none.db", TUNEGEN_CACHE=str(Path(folder, "cache")))
        for write, usual in USUAL.items():
            print(f"| {write.__name__} | {usual:,} | {run(write(usual))} | {run(write(10 * usual))} |", flush=True)
