import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from support.vllm_models import scenario

TESTS = Path(__file__).parents[1]
_SLOW_IMPORTS = ["vllm.model_executor.models.transformers", "vllm.models.deepseek_v4", "tunegen.vllm_plugin.loading"]
_SLOW_IMPORTS += ["vllm.v1.worker.cpu.standalone_model_runner", "transformers.models.llama.modeling_llama"]
_SLOW_IMPORTS += ["vllm.entrypoints.common.cli_args"]


def pytest_runtest_setup(item):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM; `make test-vllm` installs it")
    if torch.cuda.device_count() and not item.get_closest_marker("gpu"):
        pytest.skip("runs vLLM on the CPU, so it needs CUDA_VISIBLE_DEVICES to be empty")


@pytest.fixture(scope="session")
def vllm_environment(tmp_path_factory, compile_cache):
    """Loopback only, no statistics and no files of the user's. Without a GPU, a platform for the CPU."""
    plugins = tmp_path_factory.mktemp("plugins")
    if not torch.cuda.device_count():
        (record := plugins / "on_cpu-1.dist-info").mkdir()
        (record / "METADATA").write_text("Name: on-cpu\nVersion: 1\n")
        (record / "entry_points.txt").write_text("[vllm.platform_plugins]\non_cpu = support.vllm_on_cpu:plugin\n")
    variables = {
        "PYTHONPATH": os.pathsep.join([str(TESTS), str(plugins), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT") or str(tmp_path_factory.mktemp("vllm")),
        "TUNEGEN_CACHE": str(compile_cache),
        "TUNEGEN_DB": str(tmp_path_factory.mktemp("data") / "user.db"),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"], "1"),
        **dict.fromkeys(["VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"], "0"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.syspath_prepend(plugins)
        yield


@pytest.fixture(scope="session")
def in_vllm(vllm_environment):
    """`in_vllm(name, ...)` runs that function of support/vllm_scenarios.py in a new process. `.start` does not wait."""
    context = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
    if context.get_start_method() == "forkserver":
        context.set_forkserver_preload(["support.vllm_scenarios", "support.vllm_cpu_ops", *_SLOW_IMPORTS])
    with ProcessPoolExecutor(16, context, max_tasks_per_child=1) as pool:

        def run(name, *arguments, **options):
            return run.start(name, *arguments, **options).result()

        run.start = lambda name, *arguments, **options: pool.submit(scenario, name, arguments, options)
        yield run
