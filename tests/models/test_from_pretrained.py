"""tunegen inside transformers' own loading and saving, and under accelerate."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from support.checkpoints import dense_model, packed_model, write_folder
from support.models import TOKENS, assert_close, dense_mixture, logits, named

import tunegen
from tunegen import Linear, TunegenError

transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
ONE_BLOCK_ON_DISK = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
ONE_BLOCK_ON_DISK |= {"model.layers.0": "cpu", "model.layers.1": "disk"}


@pytest.fixture
def dense(tmp_path):
    model = dense_model(model_type="qwen2", tie_word_embeddings=True)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_()
    model.save_pretrained(tmp_path / "dense")
    return model


@pytest.mark.parametrize("option", ["skip", "modules_to_not_convert"])
def test_a_dense_model_is_rounded_as_it_loads_and_is_read_back(dense, option, tmp_path):
    config = tunegen.TunegenConfig(format="nvfp4", **{option: ["down_proj"]})
    model, report = from_pretrained(tmp_path / "dense", quantization_config=config, output_loading_info=True)
    assert len(named(model, Linear)) == 12 and not any(report.values())
    assert logits(model).equal(logits(tunegen.quantize_model(dense, "nvfp4", skip=["down_proj"])))

    model.save_pretrained(tmp_path / "packed", max_shard_size="50KB")
    saved = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]
    assert saved.items() >= {"quant_method": "tunegen", "format": "nvfp4", "group_size": 16}.items()
    again, report = from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert logits(again).equal(logits(model)) and not any(report.values())
    assert logits(pickle.loads(pickle.dumps(again))).equal(logits(model))


def test_each_dense_weight_is_rounded_before_the_next_is_read(dense, tmp_path, monkeypatch):
    from tunegen.models.conversion import Rounding

    held, take = [], Rounding.take

    def counting(self, *arguments):
        held.append(sum(not weight.is_meta for weight in self._model.parameters() if weight.dim() == 2))
        take(self, *arguments)

    monkeypatch.setattr(Rounding, "take", counting)
    from_pretrained(tmp_path / "dense", quantization_config=tunegen.TunegenConfig())
    assert len(held) == 14 + 6 and max(held) == 1  # the embedding


def test_a_model_loaded_from_another_library_is_saved_as_tunegens(tmp_path):
    config, tensors, _ = packed_model("nvfp4-pack-quantized", head=True, model=dense_model(tie_word_embeddings=True))
    model = tunegen.load_model(write_folder(tmp_path / "theirs", config, tensors))
    model.save_pretrained(tmp_path / "ours")
    again = from_pretrained(tmp_path / "ours")
    assert again.config.quantization_config.format == "nvfp4" and logits(again).equal(logits(model))


def test_without_tunegen_a_saved_model_raises(dense, tmp_path):
    tunegen.quantize_model(dense).save_pretrained(tmp_path / "layers")
    tunegen.quantize_model(dense_mixture("mixtral"), skip=["self_attn"]).save_pretrained(tmp_path / "experts")
    code = """
import sys, transformers
for folder in sys.argv[1:]:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError:
        print("raised")
"""
    command = [sys.executable, "-c", code, tmp_path / "layers", tmp_path / "experts"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["raised", "raised"] and "tunegen" in done.stderr


@pytest.mark.parametrize("device_map", ["auto", {"": "cpu"}, ONE_BLOCK_ON_DISK])
def test_a_device_map_changes_no_result(dense, device_map, tmp_path):
    if device_map == "auto" and torch.cuda.is_available():
        pytest.skip("the GPU's sums have another order")
    wanted = logits(tunegen.quantize_model(dense))
    dense.save_pretrained(tmp_path / "packed")
    options = {"device_map": device_map, "offload_folder": tmp_path / "offloaded"}
    assert logits(tunegen.load_model(tmp_path / "packed", **options)).equal(wanted)
    assert logits(from_pretrained(tmp_path / "packed", **options)).equal(wanted)
    config = tunegen.TunegenConfig()
    assert logits(from_pretrained(tmp_path / "dense", quantization_config=config, **options)).equal(wanted)


def test_devices_are_shared_out_by_the_packed_size(tmp_path):
    dense = dense_model(intermediate_size=2048)
    dense.save_pretrained(tmp_path / "dense")
    tunegen.quantize_model(dense).save_pretrained(tmp_path / "packed")
    size = sum(tensor.nbytes for tensor in dense.state_dict().values())
    for folder, options in (("packed", {}), ("dense", {"quantization_config": tunegen.TunegenConfig()})):
        for room, fits in ((2 * size, True), (size * 3 // 4, False)):
            places = {"device_map": "auto", "max_memory": {"cpu": room}, "offload_folder": tmp_path / "offloaded"}
            model = from_pretrained(tmp_path / folder, **places, **options)
            assert ("disk" not in getattr(model, "hf_device_map", {}).values()) == fits


def test_accelerate_offloads_a_packed_model(tmp_path):
    model = tunegen.quantize_model(dense_model(), group_size=32)
    offloaded = [
        accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu"), offload_buffers=True),
        accelerate.dispatch_model(copy.deepcopy(model), ONE_BLOCK_ON_DISK, offload_dir=tmp_path, offload_buffers=True),
    ]
    assert all(other(TOKENS).logits.equal(model(TOKENS).logits) for other in offloaded for _ in range(2))


def test_a_loaded_model_can_change_its_type(dense, tmp_path):
    model = from_pretrained(tmp_path / "dense", quantization_config=tunegen.TunegenConfig())
    assert_close(logits(copy.deepcopy(model).float()), logits(model.half()), 0.03)


def test_what_cannot_be_rounded_is_refused_by_name(dense, tmp_path):
    for options, reason in (({"format": "int3"}, "int3"), ({"group_size": 7}, "7"), ({"bits": 4}, "no option 'bits'")):
        with pytest.raises(TunegenError, match=reason):
            tunegen.TunegenConfig(**options)
    with pytest.raises(TunegenError, match=r"down_proj\.weight is \[128, 256\], but config\.json makes it"):
        from_pretrained(tmp_path / "dense", quantization_config=tunegen.TunegenConfig(), intermediate_size=64)
    dense.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    dense.save_pretrained(tmp_path / "dense")
    with pytest.raises(TunegenError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        from_pretrained(tmp_path / "dense", quantization_config=tunegen.TunegenConfig())


def test_experts_that_are_a_list_of_ordinary_modules_stay_so(tmp_path):
    class OwnModel(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.experts = torch.nn.ModuleList(type(self.model.layers[0].mlp)(config) for _ in range(2))

    model = tunegen.quantize_model(OwnModel(dense_model().config).half(), skip=["experts.1"])
    model.save_pretrained(tmp_path)
    again, x = OwnModel.from_pretrained(tmp_path), torch.ones(1, 128).half()
    assert named(again, Linear) == named(model, Linear) > {"experts.0.up_proj"}
    assert all(theirs(x).equal(ours(x)) for theirs, ours in zip(again.experts, model.experts, strict=True))


def test_activations_reach_every_layer_and_are_saved_with_the_model(dense, tmp_path):
    def activations_of(model):
        return {module.activations for module in model.modules() if isinstance(module, Linear)}

    plain = from_pretrained(tmp_path / "dense", quantization_config=tunegen.TunegenConfig())
    model = from_pretrained(tmp_path / "dense", quantization_config=tunegen.TunegenConfig(activations="fp8"))
    assert (activations_of(plain), activations_of(model)) == ({None}, {"fp8"})
    assert not logits(model).equal(logits(plain))
    assert logits(model).equal(logits(tunegen.quantize_model(dense, activations="fp8")))

    dense.save_pretrained(tmp_path / "asked")
    plain.save_pretrained(tmp_path / "plain")
    assert "activations" not in json.loads((tmp_path / "plain/config.json").read_text())["quantization_config"]
    assert activations_of(from_pretrained(tmp_path / "asked")) == {"fp8"}
    assert activations_of(tunegen.load_model(tmp_path / "asked")) == {"fp8"}
    assert activations_of(tunegen.load_model(tmp_path / "asked", activations="int8")) == {"int8"}
    assert activations_of(tunegen.load_model(tmp_path / "plain")) == {None}
    assert activations_of(tunegen.load_model(tmp_path / "plain", activations="int8")) == {"int8"}
