import warnings
from unittest import mock

import pytest
import torch
from support.checkpoints import packed_model, write_folder
from support.fake_cuda import fake_cuda

import tunegen
from tunegen.kernels import compiler
from tunegen.runtime import choosing, serving
from tunegen.runtime.warming import in_every_bucket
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


@pytest.mark.parametrize(("format", "activations"), [("int4", "fp8"), ("int4", "int8"), ("int8", None), ("fp8", "fp8")])
def test_nor_does_a_call_in_8_bits(format, activations, compiled):
    layer = tunegen.Linear(tunegen.quantize(torch.randn(2048, 256), format), activations=activations)
    with (
        fake_cuda(CATALOG.resolve_gpu("H100")) as driver,
        mock.patch.object(serving, "load", wraps=serving.load) as load,
    ):
        tunegen.warm(layer, torch.float16)
        warmed, loads = {call.args[1] for call in load.call_args_list}, driver.loads
        load.reset_mock()
        for x in (torch.zeros(m, 256, dtype=torch.float16) for m in (1, 17, 200, 5000)):
            layer(x), torch.nn.functional.linear(x, layer.weight)
    called = {call.args[1] for call in load.call_args_list}
    assert len(called) == 4 and called <= warmed and driver.loads == loads
    assert {problem.op.name for problem in called} == {"w4a8" if format == "int4" else "w8a16"}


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


@pytest.mark.parametrize(("stated", "asked"), [({}, "int8"), ({"activation": "w4afp8"}, None)])
def test_the_command_covers_activations_that_are_asked_for_or_declared(stated, asked, cli, tmp_path, monkeypatch):
    config, tensors, _ = packed_model("gptq", group=128)
    config["quantization_config"] |= stated
    folder, problems = write_folder(tmp_path / "model", config, tensors), []
    monkeypatch.setattr(choosing, "compile_kernels", lambda given, gpu: problems.extend(given) or {})
    assert cli("warm", "--model", folder, "--gpu", "H100", *(["--activations", asked] if asked else [])).status == 0
    for activations in (asked, asked or "fp8"):  # as load_model and vLLM have it
        layer = tunegen.load_model(folder, activations=activations).model.layers[0].mlp.down_proj
        assert set(in_every_bucket(layer.problems("float16"))) <= set(problems)


def test_a_cache_that_cannot_be_written_is_an_error(checkpoint, cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path / "file" / "cache"))
    with warnings.catch_warnings(action="ignore"):
        result = cli("warm", "--model", checkpoint, "--gpu", "H100")
    assert (result.status, result.out) == (1, "") and "cannot write to" in result.err
