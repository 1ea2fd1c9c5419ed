"""What vLLM's own kernels cannot be compared with: each model is judged by its dense twin. All start at once."""

import pytest
import torch
from support.vllm_models import GOLDEN_MIXTURES, assert_close, golden_mixture, tiny_llama, tiny_mixture

pytestmark = pytest.mark.gpu
DENSE = {"mxfp4": "bfloat16", "modelopt": "float16", "gptq_zero_points": "float16"}
MIXTURES = ["awq", "modelopt", "mxfp4"]
# Llama-3.2-1B's block and a long prompt, since x is rounded only for a large product.
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 1}
LONG_PROMPT = [(7 * i * i + 3 * i) % 251 for i in range(500)]


@pytest.fixture(scope="module")
def runs(in_vllm, tmp_path_factory):
    """By kind and name: a model, and what will become of it."""
    started, folder = {}, tmp_path_factory.mktemp
    for name, dtype in DENSE.items():
        model = tiny_llama(folder(name), name, attention_bias=True, mlp_bias=True)
        started["dense", name] = model, in_vllm.start("serve", model.folder, dtype=dtype)
    for name in MIXTURES:
        model = tiny_mixture(folder(name), name)
        started["mixture", name] = model, in_vllm.start("serve", model.folder)
    model = tiny_llama(folder("wide"), "compressed", **WIDE)
    limits = {"dtype": "bfloat16", "max_model_len": 512, "max_num_batched_tokens": 512}
    for name in (None, "fp8", "int8"):
        options = limits | {"additional_config": {"tunegen": {"activations": name}}}
        started["wide", name] = model, in_vllm.start("serve", model.folder, [LONG_PROMPT], **options)
    return started


@pytest.fixture(scope="module")
def golden_runs(in_vllm, tmp_path_factory):
    models = {name: golden_mixture(tmp_path_factory.mktemp(name), name) for name in GOLDEN_MIXTURES}
    options = {"dtype": "bfloat16", "max_model_len": 64}
    return {name: (each, in_vllm.start("serve", each.folder, each.prompts, **options)) for name, each in models.items()}


@pytest.mark.parametrize("name", GOLDEN_MIXTURES)
def test_models_that_the_real_libraries_packed(name, golden_runs, runs):
    model, run = golden_runs[name]
    model.assert_served(run.result())


@pytest.mark.parametrize("name", DENSE)
def test_dense_layers_with_biases(name, runs):
    model, run = runs["dense", name]
    assert len(run.result().ours[0]) == 15
    assert_close(run.result().logprobs[0], model.expected(), DENSE[name])


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(name, runs):
    model, run = runs["mixture", name]
    assert any(module.endswith("routed_experts") for module in run.result().ours[0])
    assert_close(run.result().logprobs[0], model.expected())


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_a_long_prompt_is_rounded_if_that_is_allowed(name, runs):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only on Hopper is it known that rounding wins on this layer")
    (model, rounded), (_, plain) = runs["wide", name], runs["wide", None]
    expected = model.expected(LONG_PROMPT)
    errors = [(torch.tensor(run.result().logprobs[0]) - expected).abs().mean() for run in (plain, rounded)]
    assert 1.2 * errors[0] < errors[1] < 0.1
    assert rounded.result().kernels_at_end == rounded.result().kernels_at_start
