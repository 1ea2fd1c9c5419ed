import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import (
    FP4,
    INT4,
    assert_same_logits,
    dense_model,
    golden_samples,
    packed_model,
    sample,
    write_folder,
)
from support.gpu import assert_matches, compiled_cases, crown, normal, problem_of, weight
from support.models import assert_close, dense_mixture, logits, rounded_twin

import tunegen
from tunegen.runtime.launcher import Launcher
from tunegen.runtime.serving import served

pytestmark = pytest.mark.gpu


def assert_served(cases):
    """Each case at a small and a large M, in both dtypes. The threads compile side by side."""

    def check(job):
        w, m, dtype = job
        x = normal(m, w.shape[1], dtype=dtype)
        assert_matches(tunegen.linear(x, w), x, w)

    weights = []
    for case in cases:
        weights.append(case.load({name: tensor.cuda() for name, tensor in case.tensors.items()}))
        torch.testing.assert_close(weights[-1].dequantize().cpu(), case.expected, rtol=1e-6, atol=0)
    calls = [(1, torch.float16), (3, torch.bfloat16), (70, torch.float16), (70, torch.bfloat16)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, [(w, *call) for w in weights for call in calls]))


def test_layers_packed_by_the_real_libraries():
    assert_served(golden_samples().values())


def test_every_packing_is_read_on_the_gpu():
    assert_served([sample(kind, scattered="awq" not in kind) for kind in [*INT4, *FP4]])


def test_a_compiled_graph_does_not_freeze_the_choice_of_kernel(tmp_path, monkeypatch):
    w, bias, launched, launch = weight(256, 512), normal(256), [], Launcher.launch
    crown(tmp_path, compiled_cases(problem_of(1, w))[0], compiled_cases(problem_of(256, w))[-1])
    monkeypatch.setattr(Launcher, "launch", lambda self, *args: (launched.append(self), launch(self, *args)))
    compiled = torch.compile(lambda x: tunegen.linear(x, w, bias), fullgraph=True, dynamic=True)
    for m in (256, 8, 1, 300):
        x = normal(m, 512)
        assert_matches(compiled(x), x, w, bias)
        assert launched[-1] is served(problem_of(m, w, bias=True), 0)
    assert len(set(launched)) > 1


def test_a_captured_layer_sees_new_inputs_and_a_loaded_state():
    layer, other = (tunegen.Linear(weight(176, 384), normal(176)) for _ in range(2))
    x, graph = normal(2, 384), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call for this shape
        y = layer(x)
    for source in (layer, layer, other):
        layer.load_state_dict(source.state_dict())
        x.copy_(normal(2, 384))
        graph.replay()
        assert_matches(y, x, source.weight, source.bias)


def test_a_layer_that_was_moved_or_copied_reads_its_own_tensors():
    w, x = weight(176, 384), normal(2, 384)
    layer = tunegen.Linear(w)
    layer(x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu().half().cuda()]
    layer.codes.zero_()
    for each in copies:
        assert_matches(each(x), x, w)
    with pytest.raises(tunegen.TunegenError, match="w is on cpu"):
        layer.cpu()(x)


def test_a_gradient_is_not_lost_after_a_call_without_one():
    w, x = weight(176, 384), normal(2, 384)
    tunegen.linear(x, w)
    tunegen.linear(x.requires_grad_(), w).sum().backward()
    torch.testing.assert_close(x.grad, w.dequantize().sum(0).half().expand(2, -1))


def test_a_loaded_model_matches_its_twin(tmp_path):
    config, tensors, twin = packed_model("gptq", scattered=True)
    model = tunegen.load_model(write_folder(tmp_path, config, tensors), device="cuda")
    for length in (1, 40):
        assert_same_logits(model, twin, length)


def test_loading_needs_no_more_memory_than_the_packed_model_and_one_dense_layer(tmp_path):
    dense = dense_model(hidden_size=1024, intermediate_size=16384, num_hidden_layers=1)
    write_folder(tmp_path, *packed_model("gptq", model=dense, scattered=True)[:2])
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    model = tunegen.load_model(tmp_path, device="cuda")
    assert all(tensor.is_cuda for tensor in [*model.parameters(), *model.buffers()])
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1024 * 16384 * 2


@pytest.mark.parametrize("kind", ["qwen2_moe", "llama4_text", "gpt_oss"])
def test_a_mixture_is_rounded_on_the_gpu_and_read_back_there(kind, tmp_path):
    dense = dense_mixture(kind, num_hidden_layers=1)
    model = tunegen.quantize_model(copy.deepcopy(dense).cuda(), group_size=32)
    assert_close(logits(model), logits(rounded_twin(dense, model, group_size=32)))
    model.save_pretrained(tmp_path)
    assert logits(tunegen.load_model(tmp_path, "cuda")).equal(logits(model))


@pytest.mark.parametrize("second_block", [0, "cpu"])
def test_a_device_map_places_packed_modules_and_may_leave_some_waiting_on_the_cpu(second_block, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    dense = dense_model(model_type="qwen2")
    dense.save_pretrained(tmp_path / "dense")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], 0)
    options = {"device_map": places | {"model.layers.1": second_block}}
    config = tunegen.TunegenConfig()
    rounded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=config, **options
    )
    wanted = logits(tunegen.quantize_model(dense))
    dense.save_pretrained(tmp_path / "packed")
    for model in (rounded, tunegen.load_model(tmp_path / "packed", **options)):
        assert_close(logits(model), wanted)
        assert [block.mlp.up_proj.codes.is_cuda for block in model.model.layers] == [True, second_block == 0]


def test_a_layer_follows_autocast():
    w, x = weight(176, 384), normal(2, 384)
    with torch.autocast("cuda", dtype=torch.float16):
        y = tunegen.Linear(w)(x.float())
    assert_matches(y, x, w)
