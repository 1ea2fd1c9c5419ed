"""Any op under torch.compile and in CUDA graphs."""

import pytest
import torch
from support.authors import OTHER_GPU, STAGED, WIDE, loaded
from support.fake_cuda import fake_cuda
from torch._subclasses import FakeTensorMode

import tunegen
from tunegen.ops import get_op
from tunegen.runtime import choosing, serving
from tunegen.winners.workloads import read_workload

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def ops():
    torch.compiler.reset()
    with loaded(STAGED, WIDE):
        yield


def layers(x, whole):
    results = tunegen.run("wide", {"x": x, "factor": 2.0, "step": 3}, m=x.shape[0], n=6)
    doubled = tunegen.run("staged", {"x": whole}, m=whole.shape[0], n=32, double=True, shifted=None)
    return results["totals"] + results["x"][:, 0], results["places"], doubled


def operands(m, device):
    return torch.arange(6.0 * m, device=device).view(m, 6), torch.ones(m, 32, dtype=torch.int32, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_with_no_guard_on_m_serves_every_bucket(device):
    guards = []

    def backend(graph, inputs):
        shape_env = next(each for each in inputs if isinstance(each, torch.SymInt)).node.shape_env
        guards.append(list(shape_env.guards))  # before Inductor adds one of its own, for 32-bit indices
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")(graph, inputs)

    compiled = torch.compile(layers, backend=backend, fullgraph=True)
    for m in (7, 2, 100):
        given, expected = operands(m, device), operands(m, device)
        for tensor in given:
            torch._dynamo.mark_dynamic(tensor, 0)
        torch.testing.assert_close((compiled(*given), given), (layers(*expected), expected))
    assert guards == [[]]


def test_the_built_in_front_ends_compile_whole():
    def products(a, codes, scales, out):
        tunegen.nvfp4_gemv(codes, codes, scales, scales, out=out)
        return tunegen.mm(a, a.T)

    a, codes = torch.ones(3, 40, dtype=torch.int8), torch.full((128, 32, 1), 0x22, dtype=torch.uint8)
    scales, out = torch.ones(128, 4, 1).to(torch.float8_e4m3fn), torch.zeros(128, 1, 1).half()
    assert (
        torch.compile(products, backend="aot_eager", fullgraph=True, dynamic=True)(a, codes, scales, out) == 40
    ).all()
    assert (out == 64).all()


def test_fake_tensors_get_shapes_and_launch_nothing():
    with FakeTensorMode():
        results = tunegen.run("wide", {"x": torch.ones(5, 6), "factor": 1}, m=5, n=6)
    assert {name: each.shape for name, each in results.items()} == {"totals": (5,), "places": (6,), "x": (5, 6)}


def test_no_rows_is_no_work():
    assert tunegen.run("staged", {"x": torch.ones(0, 32, dtype=torch.int32)}, m=0, n=32).shape == (0, 32)


@pytest.mark.gpu
def test_a_cuda_graph_replays_scalars_zeroing_and_in_place_writes():
    given, expected = operands(9, "cuda"), operands(9, "cuda")
    layers(*operands(9, "cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layers(*given)
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close((results, given), (layers(*expected), expected))


def test_preloading_leaves_a_call_nothing_to_do_and_only_calls_are_noted(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_WORKLOAD", str(tmp_path / "workload"))
    problems = [get_op("staged").problem(m=m, n=32) for m in (1, 2, 9)]
    with fake_cuda(OTHER_GPU) as fake:
        choices = serving.preload(problems, 0)
        assert {problem.m: choice.match for problem, choice in choices.items()} == {4: "default", 64: "default"}
        assert fake.loads == 1 and not (tmp_path / "workload").exists()
        monkeypatch.setattr(choosing, "families", None)
        monkeypatch.setattr(serving, "cached_binary", None)
        for m in (9, 10):
            tunegen.run("staged", {"x": torch.ones(m, 32, dtype=torch.int32)}, m=m, n=32)
        assert (fake.loads, len(fake.events)) == (1, 4)
    assert read_workload(tmp_path / "workload") == [problems[-1].bucketed()]
