import copy
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support.checkpoints import FP4, INT4, LLAMA, assert_same_logits, dense_model, packed_model, sample, write_folder
from torch import nn

import tunegen
from tunegen import TunegenError
from tunegen.checkpoints.folder import Checkpoint
from tunegen.checkpoints.plan import plan_model
from tunegen.models.skeleton import build_skeleton

UP = "model.layers.0.mlp.up_proj"


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, tunegen.Linear)}


@pytest.mark.parametrize("kind", [*INT4, *FP4[:-1]])
def test_a_sharded_checkpoint_matches_its_dense_twin(kind, tmp_path):
    config, tensors, twin = packed_model(kind, scattered="awq" not in kind)
    model = tunegen.load_model(write_folder(tmp_path, config, tensors, shards=3))
    assert len(quantized_names(model)) == 14 and model.dtype == torch.float16 and not model.training
    assert_same_logits(model, twin)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "phi3", "gpt_neox", "opt"])
def test_biases_tied_embeddings_and_computed_buffers(kind, tmp_path):
    dense = dense_model(
        model_type=kind, tie_word_embeddings=kind != "gpt_neox", pad_token_id=0, ffn_dim=128, head_dim=32
    )
    config, tensors, twin = packed_model("gptq", model=dense)
    model = tunegen.load_model(write_folder(tmp_path, config, tensors))
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == (kind != "gpt_neox")
    assert_same_logits(model, twin)


def test_a_quantized_head_is_not_tied_over(tmp_path):
    config, tensors, twin = packed_model("gptq", head=True, model=dense_model(tie_word_embeddings=True))
    model = tunegen.load_model(write_folder(tmp_path, config, tensors))
    assert "lm_head" in quantized_names(model)
    assert_same_logits(model, twin)


def test_modules_that_transformers_has_moved_are_found(tmp_path):
    transformers = pytest.importorskip("transformers")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(vision_config=vision, text_config=dict(LLAMA))
    config.architectures = ["LlavaForConditionalGeneration"]
    config, tensors, twin = packed_model("gptq", model=transformers.LlavaForConditionalGeneration(config).eval())
    old = {key.replace("model.language_model", "language_model.model"): value for key, value in tensors.items()}
    assert_same_logits(tunegen.load_model(write_folder(tmp_path, config, old), dtype="fp16"), twin)


def test_what_old_exporters_add_is_harmless(tmp_path):
    config, tensors, twin = packed_model("gptq_v2")
    (tmp_path / "quantize_config.json").write_text(json.dumps(config["quantization_config"]), encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 7]}', encoding="utf-8-sig")
    del config["quantization_config"]["checkpoint_format"]
    tensors |= {f"{UP}.bias": torch.zeros(256), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    model = tunegen.load_model(
        write_folder(tmp_path, config, tensors | {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    )
    assert model.get_submodule(UP).bias is None and model.generation_config.eos_token_id == [5, 7]
    assert_same_logits(model, twin)


def test_no_dense_layer_is_ever_allocated(tmp_path):
    dense_model()
    skeleton = build_skeleton(Checkpoint(write_folder(tmp_path, LLAMA)), torch.float16)
    assert all(parameter.is_meta for parameter in skeleton.parameters())
    assert not skeleton.model.rotary_emb.inv_freq.is_meta and not nn.Linear(1, 1).weight.is_meta


def test_a_checkpoints_code_is_never_run(tmp_path):
    config, tensors, twin = packed_model("awq_gemm")
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "own.py").write_text("raise SystemExit")
    model = tunegen.load_model(write_folder(tmp_path, config | {"_attn_implementation": "unheard_of"}, tensors))
    assert_same_logits(model, twin)
    with pytest.raises(TunegenError, match="never runs a checkpoint's own code"):
        tunegen.load_model(write_folder(tmp_path, config | {"model_type": "own"}))


@pytest.mark.parametrize(
    ("settings", "changes", "named"),
    [
        ({}, {"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({}, {"model.norm.weight": torch.ones(64)}, r"model.norm.weight is \[64\]"),
        ({}, {"model.norm.bias": torch.ones(128)}, "model.norm.bias"),
        ({}, {f"{UP}.qzeros": None}, "up_proj.*qzeros"),
        (
            {},
            {f"model.layers.0.mlp.experts.0.w1.{k}": v for k, v in sample("gptq").tensors.items()},
            "mixture of experts",
        ),
        ({"intermediate_size": 512}, {}, "config.json makes it"),
        ({"num_hidden_layers": 1}, {}, "no such module"),
        ({"mlp_bias": True}, {}, "no bias"),
        ({"hidden_act": "unheard_of"}, {}, "unheard_of"),
        ({"quantization_config": None}, {}, "quantization config"),
    ],
)
def test_a_checkpoint_that_does_not_add_up_is_refused(settings, changes, named, tmp_path):
    config, tensors, _ = packed_model("gptq")
    tensors = {key: value for key, value in (tensors | changes).items() if value is not None}
    with pytest.raises(TunegenError, match=named):
        tunegen.load_model(write_folder(tmp_path, config | settings, tensors))


def test_missing_and_plain_weights_get_advice(tmp_path):
    with pytest.raises(TunegenError, match="no pickled weights"):
        tunegen.load_model(write_folder(tmp_path, LLAMA))
    with pytest.raises(TunegenError, match="quantize_model"):
        tunegen.load_model(write_folder(tmp_path, LLAMA, dense_model().state_dict()))
    config, tensors, _ = packed_model("gptq")
    (write_folder(tmp_path / "cut", config, tensors, shards=2) / "model-1.safetensors").unlink()
    with pytest.raises(TunegenError, match=r"model-1\.safetensors"):
        tunegen.load_model(tmp_path / "cut")


def test_a_rounded_model_matches_its_twin_and_survives_saving(tmp_path):
    twin = dense_model(model_type="qwen2", tie_word_embeddings=True)
    model = tunegen.quantize_model(copy.deepcopy(twin), group_size=32, zero_point=True)
    assert len(quantized_names(model)) == 14
    for name in quantized_names(model):
        layer = twin.get_submodule(name)
        layer.weight.data = tunegen.quantize(layer.weight, group_size=32, zero_point=True).dequantize().half()
    assert_same_logits(model, twin)
    model.save_pretrained(tmp_path)
    assert_same_logits(tunegen.load_model(tmp_path), twin)
    assert {(p.group_size, p.zero_point) for p in plan_model(tmp_path).problems} == {(32, True)}


def test_dense_experts_load_once_they_are_saved_as_the_refusal_says(tmp_path):
    model = tunegen.quantize_model(dense_model(model_type="mixtral", num_local_experts=2))
    model.save_pretrained(tmp_path / "apart")
    with pytest.raises(TunegenError, match="save_original_format=False"):
        tunegen.load_model(tmp_path / "apart")
    model.save_pretrained(tmp_path / "joined", save_original_format=False)
    tokens = torch.tensor([[1, 2, 3]])
    assert tunegen.load_model(tmp_path / "joined")(tokens).logits.equal(model(tokens).logits)


def test_only_layers_that_can_be_replaced_are():
    twice, tied, embedding = nn.Linear(32, 32), nn.Linear(32, 8), nn.Embedding(8, 32)
    tied.weight = embedding.weight
    model = tunegen.quantize_model(nn.Sequential(embedding, twice, nn.TransformerEncoderLayer(32, 2, 32), twice, tied))
    assert quantized_names(model) == {"1"} and model[1] is model[3]
    assert model(torch.tensor([[1, 2]])).shape == (1, 2, 8)


def test_a_refusal_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.raises(TunegenError, match=r"group_size.* 7"):
        tunegen.quantize_model(model, group_size=7)
    model[1].weight.data[0, 0] = torch.inf
    with pytest.raises(TunegenError, match="1 cannot be quantized"):
        tunegen.quantize_model(model)
    with pytest.raises(TunegenError, match="single layer"):
        tunegen.quantize_model(model[0])
    assert not quantized_names(model)


def test_the_example_generates_what_the_dense_twin_does(tmp_path, monkeypatch, capsys):
    config, tensors, twin = packed_model("awq_gemm")
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
        write_folder(tmp_path, config, tensors)
    )
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path), "w9", "--tokens", "3", "--device", "cpu"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"), run_name="__main__")
    expected = twin.generate(torch.tensor([[9]]), max_new_tokens=3, do_sample=False)[0, 1:]
    assert capsys.readouterr().out.split() == [f"w{i}" for i in expected]
