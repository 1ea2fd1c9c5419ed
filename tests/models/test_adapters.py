"""PEFT's LoRA on a packed model."""

import copy

import pytest
from support.checkpoints import dense_model, packed_model, write_folder
from support.models import TOKENS, assert_close, dense_mixture, logits, named, rounded_twin

import tunegen
from tunegen import TunegenError

peft = pytest.importorskip("peft")


def adapted(model, targets=("q_proj", "v_proj"), **options):
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def test_a_saved_adapter_goes_on_a_loaded_model(tmp_path):
    config, tensors, twin = packed_model("gptq")
    folder, plain = write_folder(tmp_path / "model", config, tensors), logits(twin)
    reference = adapted(twin)
    reference.save_pretrained(tmp_path / "adapter")
    assert (logits(reference) - plain).norm() > 0.1 * plain.norm()
    assert_close(
        logits(peft.PeftModel.from_pretrained(tunegen.load_model(folder), tmp_path / "adapter")), logits(reference)
    )
    model = tunegen.load_model(folder)
    model.load_adapter(str(tmp_path / "adapter"))
    assert_close(logits(model), logits(reference))


def test_a_model_that_has_an_adapter_is_rounded_beneath_it():
    dense = adapted(dense_model(), ["q_proj", "down_proj", "lm_head"])
    model = tunegen.quantize_model(copy.deepcopy(dense))
    packed = named(model, tunegen.Linear)
    assert len(packed) == 14 and not any("lora" in name or "lm_head" in name for name in packed)
    assert_close(logits(model), logits(rounded_twin(dense, model)))


@pytest.mark.parametrize(
    ("kind", "targets", "count"), [("llama", "all-linear", 28), ("mixtral", ["q_proj", "o_proj"], 8)]
)
def test_an_adapter_gets_the_gradients_that_it_gets_on_the_dense_twin(kind, targets, count):
    dense = dense_model() if kind == "llama" else dense_mixture(kind)
    packed = tunegen.quantize_model(copy.deepcopy(dense))
    twin, model = adapted(rounded_twin(dense, packed), targets), adapted(packed, targets)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(twin))
    for each in (model, twin):
        each(TOKENS, labels=TOKENS).loss.backward()
    trained = {name: parameter for name, parameter in twin.named_parameters() if parameter.requires_grad}
    assert len(trained) == count
    for name, parameter in trained.items():
        assert_close(model.get_parameter(name).grad, parameter.grad, 0.03)


def test_what_needs_the_dense_weight_is_refused():
    with pytest.raises(TunegenError, match="to merge an adapter"):
        adapted(tunegen.quantize_model(dense_model())).merge_and_unload()
    model = adapted(dense_model(), use_dora=True)
    with pytest.raises(TunegenError, match="DoRA"):
        tunegen.quantize_model(model)
    assert not named(model, tunegen.Linear)
