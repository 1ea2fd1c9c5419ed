import pytest
from support.vllm_models import GOLDEN_MIXTURES, assert_close, golden_mixture, tiny_mixture

EXPERTS = "model.layers.0.mlp.experts.routed_experts"


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed_zero_points", "nvfp4", "modelopt", "mxfp4"])
def test_each_format_gives_what_its_dense_twin_does(name, in_vllm, tmp_path):
    """Global scales differ between the experts, and between gate and up."""
    model = tiny_mixture(tmp_path, name)
    served = in_vllm("serve", model.folder)
    assert EXPERTS in served.ours[0]
    assert_close(served.logprobs[0], model.expected())


@pytest.mark.parametrize(
    ("name", "width", "arguments"),
    [
        ("compressed", 256, {"tensor_parallel_size": 2}),
        ("awq", 384, {"tensor_parallel_size": 2}),  # a rank has a group and a half
        ("gptq", 256, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_the_ranks_add_up(name, width, arguments, in_vllm, tmp_path):
    model = tiny_mixture(tmp_path, name, moe_intermediate_size=width)
    served = in_vllm("serve", model.folder, **arguments)
    assert [EXPERTS in names for names in served.ours] == [True, True]
    assert_close(served.logprobs[0], model.expected())


def test_with_lora_they_are_handed_back_as_they_were_loaded(in_vllm, tmp_path):
    log, given = in_vllm("hand_back_experts", tiny_mixture(tmp_path, "gptq").folder, enable_lora=True)
    assert f"leaves {EXPERTS} to vLLM's own kernel: LoRA" in log[0]
    assert {"w13_qweight", "w2_scales"} <= given and not any("tunegen" in name for name in given)


def test_a_reload_keeps_every_address(in_vllm, tmp_path):
    first, second = (tiny_mixture(tmp_path / str(seed), "compressed", seed) for seed in (0, 1))
    states = in_vllm("reload", [first.folder, second.folder, first.folder])
    assert states[0] == states[2] and states[1][1] == states[0][1]
    assert_close(states[1][0], second.expected())


@pytest.mark.parametrize("name", GOLDEN_MIXTURES)
def test_models_that_the_real_libraries_packed(name, in_vllm, tmp_path):
    model = golden_mixture(tmp_path, name)
    model.assert_served(in_vllm("serve", model.folder, model.prompts, dtype="bfloat16", max_model_len=64))
