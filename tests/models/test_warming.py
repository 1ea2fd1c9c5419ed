import warnings

import pytest
import torch
from support.checkpoints import packed_model, write_folder
from support.fake_cuda import fake_cuda

import tunegen
from tunegen.kernels import compiler
from tunegen.runtime import choosing
from tunegen.winners.catalog import CATALOG


@pytest.fixture
def compiled(monkeypatch):
    """The code that NVRTC would have been given."""
    sources = []
    monkeypatch.setattr(
        choosing, "cached_binary", lambda k, arch: sources.append(k.source) or compiler.Binary(b"", k.launch)
    )
    return sources


def weights(count, n, k):
    return [tunegen.quantize(torch.randn(n, k), group_size=64) for _ in range(count)]


def test_after_warm_no_call_loads_a_kernel(compiled):
    layer = tunegen.Linear(*weights(1, 64, 128), torch.zeros(64, dtype=torch.float16))
    experts = tunegen.Experts(weights(4, 64, 128), weights(4, 64, 128), weights(4, 128, 64))
    inputs = [torch.zeros(m, 128, dtype=torch.float16) for m in (1, 3, 17, 200, 5000)]
    routings = [(torch.zeros(len(x), 2, dtype=torch.int64), x[:, :2].contiguous()) for x in inputs]
    with fake_cuda(CATALOG.resolve_gpu("H100")) as driver:
        tunegen.warm(torch.nn.ModuleList([layer, experts]), top_k=2)
        loads = driver.loads
        for x, routing in zip(inputs, routings, strict=True):
            layer(x), experts(x, *routing)
    assert driver.loads == loads == len(compiled) > 2 and len(driver.events) >= 10


def test_a_model_on_the_cpu_needs_nothing(compiled):
    tunegen.warm(tunegen.Linear(*weights(1, 64, 128)))
    assert not compiled


def test_what_cannot_be_warmed_is_named():
    experts = tunegen.Experts(None, weights(2, 64, 64), weights(2, 64, 64))
    with pytest.raises(tunegen.TunegenError, match="not Weight"):
        tunegen.warm(*weights(1, 64, 64))
    with pytest.raises(tunegen.TunegenError, match="float32"):
        tunegen.warm(experts, torch.float32)
    with fake_cuda(CATALOG.resolve_gpu("H100")), pytest.raises(tunegen.TunegenError, match="top_k"):
        tunegen.warm(experts)


@pytest.fixture
def checkpoint(tmp_path):
    return write_folder(tmp_path / "model", *packed_model("gptq", scattered=True)[:2])


def test_the_command_compiles_all_that_the_loaded_model_needs(checkpoint, compiled, cli):
    results = cli("warm", "--model", checkpoint, "--gpu", "sm_80", "--gpu", "H100", "--json").data["results"]
    assert [result["problems"] > 40 for result in results] == [True, True]
    in_advance, model = set(compiled), tunegen.load_model(checkpoint, device="cpu")
    compiled.clear()
    with fake_cuda(CATALOG.resolve_gpu("H100")):
        tunegen.warm(model)
    assert compiled and set(compiled) <= in_advance


def test_a_cache_that_cannot_be_written_is_an_error(checkpoint, cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path / "file" / "cache"))
    with warnings.catch_warnings(action="ignore"):
        result = cli("warm", "--model", checkpoint, "--gpu", "H100")
    assert (result.status, result.out) == (1, "") and "cannot write to" in result.err
