"""`quantize_model` leaves a model that works, or refuses and leaves it whole."""

import copy

import pytest
import torch
from support.checkpoints import dense_model
from support.models import TOKENS, assert_close, logits, named, rounded_twin
from torch import nn

import tunegen
from tunegen import Linear, TunegenError
from tunegen.checkpoints.plan import plan_model

transformers = pytest.importorskip("transformers")


def t5(dtype):
    sizes = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 1, "vocab_size": 96}
    torch.manual_seed(0)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=dtype).eval()


@pytest.mark.filterwarnings("error:this code computes with the weight")
@pytest.mark.parametrize(("kind", "count"), [("qwen2", 14), ("gpt2", 8), ("falcon", 8), ("mamba", 6), ("rwkv", 10)])
def test_a_rounded_model_matches_its_twin_and_its_plan_and_survives_saving(kind, count, tmp_path):
    dense = dense_model(model_type=kind, tie_word_embeddings=True)
    dense.save_pretrained(tmp_path / "dense")
    model = tunegen.quantize_model(copy.deepcopy(dense), group_size=32, zero_point=True)
    assert len(named(model, Linear)) == count
    assert_close(logits(model), logits(rounded_twin(dense, model, group_size=32, zero_point=True)))

    posed = {name: model.get_submodule(name).problems("float16")[0] for name in named(model, Linear)}
    model.save_pretrained(tmp_path / "packed")
    for plan in (plan_model(tmp_path / "dense", group_size=32, zero_point=True), plan_model(tmp_path / "packed")):
        assert {name: p for name, p in plan.layers.items() if not name.endswith(("qkv_proj", "gate_up_proj"))} == posed
    assert_close(logits(tunegen.load_model(tmp_path / "packed")), logits(model), 0.002)  # RWKV reads some as float32


def test_only_layers_that_can_be_replaced_are():
    twice, tied, embedding = nn.Linear(32, 32), nn.Linear(32, 8), nn.Embedding(8, 32)
    tied.weight = embedding.weight
    model = tunegen.quantize_model(nn.Sequential(embedding, twice, nn.TransformerEncoderLayer(32, 2, 32), twice, tied))
    assert named(model, Linear) == {"1"} and model[1] is model[3]
    assert model(torch.tensor([[1, 2]])).shape == (1, 2, 8)


def test_a_subclass_is_replaced_only_if_it_is_a_plain_product():
    def subclass(**methods):
        return type("Own", (nn.Linear,), methods)(32, 32)

    patched = nn.Linear(32, 32)
    patched.forward = lambda x: x
    others = [
        subclass(forward=lambda self, x: 2 * nn.Linear.forward(self, x)),
        subclass(forward=lambda self, x: nn.Linear.forward(self, x).clamp(-1000, 1000)),
        subclass(forward=lambda self, x: nn.functional.dropout(nn.Linear.forward(self, x), 0.5, self.training)).eval(),
        subclass(forward=lambda self, x, scale=1: scale * nn.Linear.forward(self, x)),
        subclass(norm=lambda self: self.weight.norm()),
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        patched,
    ]
    plain = [subclass(), subclass(forward=lambda self, x: x @ self.weight.T + self.bias)]
    assert named(tunegen.quantize_model(nn.Sequential(*plain, *others)), Linear) == {"0", "1"}


@pytest.mark.parametrize(
    ("skip", "count"),
    [(["down_proj"], 12), ("layers.0", 7), (["model.layers.1.mlp", "*_attn"], 3), (["layers.*.mlp.up_proj"], 12)],
)
def test_skipped_modules_stay_dense(skip, count):
    assert len(named(tunegen.quantize_model(dense_model(), skip=skip), Linear)) == count


def test_a_skipped_name_that_is_only_a_piece_of_one_is_reported():
    with pytest.warns(UserWarning, match="skip names proj, but"):
        assert len(named(tunegen.quantize_model(dense_model(), skip=["proj"]), Linear)) == 14


def test_hooks_and_their_handles_outlive_the_layer():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 32)).bfloat16(), torch.randn(4, 128).bfloat16()
    model[0].register_forward_pre_hook(lambda _, inputs, named: ((inputs[0] * 4,), named), with_kwargs=True)
    handle, model[1].offset = model[1].register_forward_hook(lambda layer, _, y: y + layer.offset), 1
    wanted = model(x)
    assert_close(tunegen.quantize_model(model, group_size=32)(x), wanted, 0.15)
    assert named(model, Linear) == {"0", "1"}
    handle.remove()
    assert_close(model(x) + 1, wanted, 0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["proj", "t_embedder"])  # as diffusion transformers have them
def test_a_module_may_cast_its_input_to_a_layers_type(dtype, name):
    model = nn.ModuleDict({name: nn.Linear(128, 64, bias=False), "out": nn.Linear(64, 8)}).to(dtype)
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
    wanted = model[name](x.to(dtype))
    layer = tunegen.quantize_model(model, group_size=32)[name]
    found = layer(x.to(layer.weight.dtype))
    assert found.dtype == dtype and isinstance(layer, Linear) == (name == "proj")
    assert_close(found, wanted, 0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_t5_generates_and_keeps_the_layer_that_would_overflow(dtype):
    dense, inputs = t5(dtype), {"decoder_input_ids": TOKENS[:, :3]}
    model = tunegen.quantize_model(copy.deepcopy(dense), group_size=32)
    assert any(name.endswith(".wo") for name in named(model, Linear)) == (dtype == torch.bfloat16)
    assert_close(logits(model, **inputs), logits(rounded_twin(dense, model, group_size=32), **inputs), 0.03)
    assert model.generate(TOKENS, max_new_tokens=2).shape[1] > 1


def test_a_model_built_from_the_same_config_is_not_marked_as_quantized():
    model = dense_model()
    other = transformers.AutoModelForCausalLM.from_config(model.config)
    tunegen.quantize_model(model)
    assert model.model.layers[0].self_attn.config is model.config
    assert model.config.quantization_config.format == "int4" and not hasattr(other.config, "quantization_config")


def test_a_refusal_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    for options, reason in (({"group_size": 7}, r"group_size.* 7"), ({"skip": [3]}, "skip must list names")):
        with pytest.raises(TunegenError, match=reason):
            tunegen.quantize_model(model, **options)
    for value in (torch.inf, torch.nan, 3e38):
        model[1].weight.data[0, 0] = value
        with pytest.raises(TunegenError, match="1 cannot be quantized"):
            tunegen.quantize_model(model)
    model[1].to("meta")
    with pytest.raises(TunegenError, match=r"1 cannot be quantized.*meta"):
        tunegen.quantize_model(model)
    with pytest.raises(TunegenError, match="single layer"):
        tunegen.quantize_model(model[0])
    assert not named(model, Linear)
