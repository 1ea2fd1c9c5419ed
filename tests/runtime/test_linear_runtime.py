"""`linear` among streams, threads, processes, devices and CUDA graphs."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.gpu import DEVICE, assert_matches, each_kernel, normal, problem_of, run_python, weight
from support.kernel_cases import draw_case, kinds_on

import tunegen
from tunegen.kernels.driver import device_gpu
from tunegen.ops import families, get_op
from tunegen.runtime.serving import load
from tunegen.tuning.measuring.timing import chained_and_spaced
from tunegen.tuning.measuring.workload import Workload

pytestmark = pytest.mark.gpu


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A test that uses this also needs a shape of its own, since a process keeps the kernels it has loaded."""
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_two_streams_share_a_weight():
    w = weight(256, 14336)
    sources = {torch.cuda.Stream(): normal(4, m, 14336) for m in (1, 64)}
    results = {stream: [] for stream in sources}
    torch.cuda.synchronize()
    for call in range(1000):
        for stream, source in sources.items():
            with torch.cuda.stream(stream):
                results[stream].append(tunegen.linear(source[call % 4] * 1, w))
    torch.cuda.synchronize()
    for stream, source in sources.items():
        rounds = torch.stack(results[stream]).unflatten(0, (-1, 4))
        assert_matches(rounds[0], source, w)
        assert (rounds == rounds[0]).all()


@pytest.mark.parametrize("m", [1, 16, 200])
def test_a_kernel_waits_for_the_one_that_writes_its_input(m, tmp_path):
    w, start = tunegen.quantize(normal(2048, 2048) / 2048**0.5), normal(m, 2048)

    def chain(between):
        x = start
        for _ in range(24):  # the allocator hands each output the memory of an input that was just read
            x = tunegen.linear(x, w)
            between()
        return x

    for _ in each_kernel(tmp_path, problem_of(m, w)):
        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = chain(lambda: None)
        for _ in range(5):
            graph.replay()
            assert torch.equal(y, expected)


@pytest.mark.parametrize("m", [1, 24, 300])
def test_a_first_call_inside_a_graph_capture(m, empty_cache):
    w, x, bias, graph = weight(336 + m, 1088), normal(m, 1088), normal(336 + m), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tunegen.linear(x, w, bias)
    assert list(empty_cache.glob("*/kernel.cubin"))
    for _ in range(3):
        x.copy_(normal(m, 1088))
        graph.replay()
        assert_matches(y, x, w, bias)


def test_threads_make_their_first_calls_at_once(empty_cache):
    weights = [weight(400, 704)] * 4 + [weight(416 + 16 * i, 768 + 64 * i) for i in range(4)]
    inputs, barrier = [normal(3, w.shape[1]) for w in weights], threading.Barrier(8)

    def calls(x, w):
        barrier.wait()
        return [tunegen.linear(x, w) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        for results, x, w in zip(pool.map(calls, inputs, weights), inputs, weights, strict=True):
            assert_matches(torch.stack(results), x.expand(50, -1, -1), w)
    run_python("""
import tunegen, tunegen.kernels.compiler
from support.gpu import assert_matches, normal, weight
del tunegen.kernels.compiler.compile_cubin  # only the cache can serve this process
w, x = weight(400, 704), normal(3, 704)
assert_matches(tunegen.linear(x, w), x, w)
""")


def test_the_first_answer_owes_nothing_to_old_memory(empty_cache):
    w, x, bias = weight(272, 14336), normal(1, 14336), normal(272)
    inputs = [x, bias, *w.tensors.values()]
    before = [tensor.clone() for tensor in inputs]
    torch.full((1, 272), torch.nan, device=DEVICE, dtype=torch.float16)  # freed at once, and reused for y
    for y in [tunegen.linear(x, w, bias) for _ in range(3)]:
        assert_matches(y, x, w, bias)
    assert all(map(torch.equal, inputs, before))


def test_a_child_forked_after_import_and_lookup_can_use_the_gpu():
    run_python("""
import multiprocessing, torch, tunegen
from support.gpu import assert_matches, normal
w = tunegen.quantize(torch.randn(64, 256))
tunegen.linear(torch.ones(1, 256, dtype=torch.float16), w)
tunegen.lookup("w4a16", m=1, n=64, k=256, gpu="sm_90a")
assert not torch.cuda.is_initialized()

def serve():
    x, moved = normal(1, 256), w.to("cuda")
    assert_matches(tunegen.linear(x, moved), x, moved)

child = multiprocessing.get_context("fork").Process(target=serve)
child.start()
child.join()
assert child.exitcode == 0
""")


def test_tensors_on_different_devices_are_refused_even_after_a_good_call():
    w, x, bias = weight(64, 256), normal(1, 256), normal(64)
    tunegen.linear(x, w, bias)
    for arguments in [(x.cpu(), w, None), (x, w.to("cpu"), None), (x, w, bias.cpu()), (x.cpu(), w, bias)]:
        with pytest.raises(tunegen.TunegenError, match=r"cpu.*cuda:0|cuda:0.*cpu"):
            tunegen.linear(*arguments)
    assert_matches(tunegen.linear(x, w, bias), x, w, bias)


def test_the_launch_goes_to_the_device_of_the_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1"):
        w, x = weight(64, 256).to(device), normal(1, 256).to(device)
        assert_matches(tunegen.linear(x, w), x, w)
        assert torch.cuda.current_device() == 0
    with pytest.raises(tunegen.TunegenError, match="cuda:1"):
        tunegen.linear(x.to("cuda:0"), w)


def test_a_block_outlives_its_clusters_last_signals():
    """Sixteen warps with a short epilogue are the likeliest to let a block exit first, which fails the launch."""
    gpu, family = device_gpu(0), families()["w4a16_wgmma"]
    if not gpu.has("wgmma"):
        pytest.skip("needs wgmma")
    problem = get_op("w4a16").problem(m=32, n=28672, k=4096)
    config = {**family.space.default, "BLOCK_M": 32, "BLOCK_N": 256, "WARPS_N": 16, "MULTICAST": 4, "STAGES": 4}
    workload, launcher = Workload(problem, 0), load(family.render(problem, gpu, config), problem, 0)
    for _ in range(20):
        chained_and_spaced(workload.calls(launcher))
    workload.check(launcher)


@pytest.mark.parametrize(("n", "k"), [(48, 64), (1024, 4096), (4096, 2880), (576, 8192), (4096, 14336)])
def test_one_row_meets_reordered_columns_in_every_decode_config(n, k):
    """Small layers gather x themselves, which the differential test seldom draws."""
    problem = get_op("w4a16").problem(m=1, n=n, k=k, reordered=True, bias=True)
    workload, rng = Workload(problem, 0), random.Random(0)
    for kind in kinds_on(device_gpu(0)):
        if kind.family.name == "w4a16_decode":
            for _ in range(2):
                workload.check(load(draw_case(kind, rng, problem).kernel, problem, 0))


def test_a_stage_is_not_refilled_under_its_readers():
    """Many small blocks on an SM queue up shared-memory loads, while warm weights refill two stages quickly."""
    family, problem = families()["w4a16_mma"], get_op("w4a16").problem(m=8, n=19456, k=2560)
    tiles = {"BLOCK_M": 8, "BLOCK_N": 16, "BLOCK_K": 512, "WARPS_N": 1, "WARPS_K": 4}
    config = {**family.space.default, **tiles, "STAGES": 2, "X_STAGES": 4, "SCALE": "sums", "UNPACK": "shift"}
    workload, launcher = Workload(problem, 0), load(family.render(problem, device_gpu(0), config), problem, 0)
    for _ in range(1000):
        workload.check(launcher)
