"""What tunegen 0.1.0 saved, in each way that it could, with the outputs that it computed."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import assert_close, named

import tunegen

transformers = pytest.importorskip("transformers")
SAMPLES = Path(__file__).parents[1] / "samples/models_v1"
OUTPUTS = load_file(SAMPLES / "outputs.safetensors")
TOKENS = torch.tensor([[1, 5, 9, 2]])


@pytest.mark.parametrize(
    ("name", "layers"), [("rounded", 7), ("repacked", 8), ("experts_joined", 4), ("experts_apart", 4)]
)
def test_a_saved_folder_loads_and_can_be_saved_again(name, layers, tmp_path):
    read, model = transformers.AutoModelForCausalLM.from_pretrained, tunegen.load_model(SAMPLES / name)
    model.save_pretrained(tmp_path)
    for each in (model, read(SAMPLES / name, quantization_config=tunegen.TunegenConfig()), read(tmp_path)):
        assert len(named(each, tunegen.Linear)) == layers
        assert_close(each(TOKENS).logits, OUTPUTS[name], 0.002)


def test_a_state_dict_loads_into_a_rounded_model():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(SAMPLES / "rounded"))
    tunegen.quantize_model(model.eval()).load_state_dict(torch.load(SAMPLES / "state_dict.pt"))
    assert_close(model(TOKENS).logits, OUTPUTS["rounded"], 0.002)


def test_a_pickled_module_loads_and_gains_a_type():
    module = pickle.loads((SAMPLES / "module.pickle").read_bytes())
    assert_close(module(torch.eye(32).half()[:4]), OUTPUTS["module"], 0.002)
    assert module[0].weight.dtype == torch.float16 and isinstance(module[2], tunegen.Linear)
