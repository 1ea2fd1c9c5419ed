"""Engines take long to start, so all of this file's start at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.vllm_models import PROMPT, add_adapter, assert_close, tiny_llama, tiny_mixture
from support.vllm_server import assert_completed, complete_over_http

pytestmark = pytest.mark.gpu
DTYPES = {"gptq": "float16", "awq": "float16", "compressed": "bfloat16", "nvfp4": "bfloat16"}


@pytest.fixture(scope="module")
def runs(in_vllm, tmp_path_factory):
    """By name: a model, and what will become of it."""

    def llama(name, **options):
        return tiny_llama(tmp_path_factory.mktemp(name), name, same_global_scales=True, **options)

    started = {}
    with ThreadPoolExecutor() as threads:
        model = llama("gptq")
        started["http"] = model, threads.submit(complete_over_http, model.folder)
        first, second = (llama("gptq_act_order_32", seed=seed) for seed in (0, 1))
        started["sleep"] = second, in_vllm.start("sleep_and_wake", first.folder, second.folder)
        model = llama("gptq")
        started["sums"] = model, in_vllm.start("serve_compiled", model.folder, model_impl="transformers")
        model = llama("gptq")
        plain, adapter = model.expected_next(), add_adapter(tmp_path_factory.mktemp("lora") / "adapter", model)
        started["lora"] = (plain, model.expected_next()), in_vllm.start("serve_with_adapter", model.folder, adapter)
        model = tiny_mixture(tmp_path_factory.mktemp("experts"), "gptq")
        started["experts"] = model, in_vllm.start("serve", model.folder, enforce_eager=False)
        for name, dtype in DTYPES.items():
            model = llama(name, attention_bias=name == "awq")
            both = [in_vllm.start("serve", model.folder, dtype=dtype, quantization=each) for each in ("tunegen", None)]
            started[name] = model, both
        yield started


@pytest.mark.parametrize("name", DTYPES)
def test_our_kernels_agree_with_vllms_own(name, runs):
    model, (ours, theirs) = runs[name]
    assert len(ours.result().ours[0]) == 15
    assert ours.result().kernels_at_end == ours.result().kernels_at_start > 0
    assert_close(ours.result().logprobs[0], model.expected(), DTYPES[name])
    assert_close(ours.result().logprobs[0], theirs.result().logprobs[0], DTYPES[name])
    assert theirs.result().ours == [[]]


def test_a_batch_with_and_without_an_adapter(runs):
    expected, run = runs["lora"]
    for found, wanted in zip(run.result()[0], expected, strict=True):
        assert_close(found, wanted)


def test_vllm_serve_answers_over_http(runs):
    model, run = runs["http"]
    choice, log = run.result()
    assert_completed(choice, model)
    assert "tunegen serves 8 layers" in log and "tunegen tune --workload" in log


def test_a_sum_is_joined_to_its_norm(runs):
    model, run = runs["sums"]
    assert_close(run.result().logprobs[0], model.expected())
    assert (run.result().calls["tunegen_vllm::add_norm"], run.result().calls["tunegen_vllm::norm"]) == (4, 1)


def test_experts_run_in_graphs(runs):
    model, run = runs["experts"]
    served = run.result()
    assert any(name.endswith("routed_experts") for name in served.ours[0])
    assert served.kernels_at_end == served.kernels_at_start
    assert_close(served.logprobs[0], model.expected())
    greedy = model.twin(torch.tensor([PROMPT + served.tokens])).logits[0, len(PROMPT) - 1 : -1].detach()
    assert_close(greedy[range(len(greedy)), served.tokens], greedy.amax(1))


def test_graphs_outlive_sleep_and_reloading(runs):
    other, run = runs["sleep"]
    woken, reloaded, freed = run.result()
    assert woken == [woken[0]] * 5
    assert_close(reloaded, other.expected())
    assert freed == 1
