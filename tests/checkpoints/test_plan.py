import json

import pytest
import torch
from support.checkpoints import FP4, INT4, LLAMA, compressed, dense_model, packed_model, shared_folder, write_folder

import tunegen
from tunegen import TunegenError
from tunegen.checkpoints.architectures import KNOWN, linear_layers
from tunegen.checkpoints.plan import plan_model
from tunegen.checkpoints.settings import Settings
from tunegen.cli import main

SMALL = LLAMA | {"hidden_size": 512, "intermediate_size": 1536}
ATTENTION, MLP = {(512, 512), (256, 512), (1024, 512)}, {(1536, 512), (3072, 512), (512, 1536)}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
COMPRESSED = compressed("pack-quantized", group_size=128)
LARGE = LLAMA | {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8}


def shapes(plan):
    return {(problem.n, problem.k) for problem in plan.problems}


def planned(folder, quantization, config=SMALL, **options):
    return plan_model(write_folder(folder, config | {"quantization_config": quantization}), **options)


def test_a_plain_model_takes_the_flags_at_every_bucket(tmp_path):
    plan = planned(tmp_path, None, group_size=32, zero_point=True)
    assert shapes(plan) == ATTENTION | MLP
    assert {(p.group_size, p.zero_point, p.dtype) for p in plan.problems} == {(32, True, "float16")}
    assert [p.m for p in plan.problems] == [1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048] * 6
    assert {(p.group_size, p.dtype) for p in planned(tmp_path, None, format="nvfp4", dtype="bf16").problems} == {
        (16, "bfloat16")
    }


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (COMPRESSED | {"ignore": ["lm_head", "re:.*self_attn.*"]}, MLP),
        (COMPRESSED | {"ignore": ["self_attn", "re:self_attn"]}, ATTENTION | MLP | {(96, 512)}),
        (compressed("pack-quantized", ["re:.*down_proj$"], group_size=128), {(512, 1536)}),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, MLP),
        (GPTQ | {"dynamic": {"+:.*": {}, "-:.*mlp.*": {}}}, ATTENTION),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, MLP - {(3072, 512)}),
        (GPTQ | {"lm_head": True}, ATTENTION | MLP | {(96, 512)}),
        ({"quant_method": "modelopt", "ignore": ["lm_head", "model.layers.*.self_attn"]}, MLP),
    ],
)
def test_each_librarys_skip_list_has_its_own_syntax(quantization, expected, tmp_path):
    assert shapes(planned(tmp_path, quantization)) == expected


def test_overrides_apply_to_their_modules_only(tmp_path):
    plan = planned(tmp_path, GPTQ | {"dynamic": {r".*\.0\..*down": {"group_size": 32}, "+:.*k_proj": {"bits": 3}}})
    assert {(p.n, p.k) for p in plan.problems if p.group_size == 32} == {(512, 1536)}
    assert {(p.n, p.k) for p in plan.problems if p.group_size == 128} == (ATTENTION | MLP) - {(1024, 512)}
    assert plan.notes[-1].startswith("not served: self_attn.k_proj: 3-bit")


def test_a_named_target_outranks_the_class(tmp_path):
    special = {"targets": ["re:.*mlp"], "weights": {"num_bits": 4, "type": "float", "group_size": 16}}
    groups = COMPRESSED["config_groups"] | {"b": special}
    plan = planned(tmp_path, COMPRESSED | {"format": "mixed-precision", "config_groups": groups})
    assert {(p.n, p.k) for p in plan.problems if p.format == "nvfp4"} == MLP


def test_a_shard_that_cuts_a_group_is_named(tmp_path):
    config = LARGE | {"intermediate_size": 29568}
    assert (8192, 29568) in shapes(planned(tmp_path, GPTQ, config))
    plan = planned(tmp_path, GPTQ, config, tp=4)
    assert {p.k for p in plan.problems} == {8192, 2048}
    assert all(part in plan.notes[-1] for part in ("not served", "down_proj", "7392", "group size 128"))
    assert (8192, 7392) in shapes(planned(tmp_path, GPTQ | {"group_size": -1}, config, tp=4))


def test_key_value_heads_are_repeated_beyond_their_number(tmp_path):
    config = LARGE | {"intermediate_size": 28672}
    assert shapes(planned(tmp_path, AWQ, config, tp=8)) >= {(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)}
    for kind in ("llama", "phi3"):
        assert (768, 8192) in shapes(planned(tmp_path, AWQ, config | {"model_type": kind}, tp=16))


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in [*INT4, *FP4[:-1]]), ("gptq", {"symmetric": True}), ("gptq", {"group": 96})],
)
def test_the_plan_is_what_a_loaded_model_asks_for(kind, options, tmp_path):
    config, tensors, _ = packed_model(kind, **options)
    plan = plan_model(write_folder(tmp_path / "whole", config, tensors, shards=2))
    assert set(plan.problems) == set(plan_model(write_folder(tmp_path / "bare", config)).problems)
    layouts = [m.weight.layout for m in tunegen.load_model(tmp_path / "whole").modules() if type(m) is tunegen.Linear]
    asked = {(each.n, each.k, each.format, each.group_size, each.zero_point) for each in layouts}
    assert len(layouts) == 14 and asked <= {(p.n, p.k, p.format, p.group_size, p.zero_point) for p in plan.problems}


def test_headers_outweigh_the_config_and_need_no_known_architecture(tmp_path):
    config, tensors, _ = packed_model("awq_gemm")
    tensors = {key: value for key, value in tensors.items() if "self_attn" not in key}
    tensors["model.layers.0.self_attn.q_proj.weight"] = torch.zeros(128, 128)
    tensors["model.layers.0.mlp.experts.down_proj_blocks"] = torch.zeros(2, 16, 1, 16, dtype=torch.uint8)
    plan = plan_model(write_folder(tmp_path, config | {"model_type": "unheard_of"}, tensors))
    assert shapes(plan) == {(256, 128), (512, 128), (128, 256)}
    assert plan.notes[-1].startswith("not served: mlp.experts: a mixture of experts")


@pytest.mark.parametrize("kind", [kind for kind in KNOWN if "_vl" not in kind])
def test_shapes_from_the_config_are_those_that_transformers_builds(kind):
    sizes = {"head_dim": 32 if kind in ("stablelm", "olmoe") else 64, "shared_expert_intermediate_size": 48}
    with torch.device("meta"):
        model = dense_model(model_type=kind, pad_token_id=0, **sizes)
    built = {name: tuple(layer.weight.shape) for name, layer in model.named_modules() if type(layer) is torch.nn.Linear}
    derived = linear_layers(Settings("config", LLAMA | sizes | {"model_type": kind}), nested=False)
    assert {name: shape for name, shape in derived.items() if ".experts." not in name} == {
        name: shape for name, shape in built.items() if not name.endswith("gate")
    }


def test_the_config_is_found_in_side_files_and_in_text_config(tmp_path):
    nested = {"model_type": "llava", "text_config": SMALL | {"quantization_config": AWQ}}
    assert all(p.zero_point for p in plan_model(write_folder(tmp_path, nested)).problems)
    side = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*mlp*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    assert {(p.n, p.k, p.format) for p in planned(tmp_path, None).problems} == {(*s, "nvfp4") for s in ATTENTION}


@pytest.mark.parametrize(
    ("kind", "hidden", "q", "kv"), [("gemma3_text", 2560, 2048, 1024), ("mistral", 4096, 4096, 1024)]
)
def test_a_text_config_may_leave_its_heads_to_transformers_defaults(kind, hidden, q, kv, tmp_path):
    text = {"model_type": kind, "hidden_size": hidden, "intermediate_size": 10240}
    found = shapes(plan_model(write_folder(tmp_path, {"text_config": text})))
    assert {(q, hidden), (kv, hidden), (hidden, q), (q + 2 * kv, hidden)} <= found


@pytest.mark.parametrize("name", ["n_head", "n_heads", "num_heads"])
def test_older_architectures_name_their_heads_otherwise(name, tmp_path):
    tensors = {"h.0.mlp.down_proj.weight": torch.zeros(256, 512)}
    assert shapes(plan_model(write_folder(tmp_path, {name: 4}, tensors), tp=2)) == {(256, 256)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_another_editor_reads_the_same(encoding, tmp_path):
    clean = planned(tmp_path, AWQ)
    text = json.dumps(SMALL | {"quantization_config": AWQ}, indent="\t", sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert plan_model(tmp_path) == clean


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"model_type": "mamba"}, {}, "mamba"),
        ({"hidden_size": None}, {}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers"),
        ({"quantization_config": GPTQ | {"bits": 3}}, {}, "3-bit"),
        ({"quantization_config": "awq"}, {}, "JSON object"),
        ({"quantization_config": GPTQ}, {"group_size": 32}, "group_size 128, not 32"),
        ({"quantization_config": AWQ}, {"zero_point": False}, "zero_point True, not False"),
        ({}, {"tp": 3}, "4 attention heads"),
        ({}, {"tp": 0}, "tp must be"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(changes, options, named, tmp_path):
    with pytest.raises(TunegenError, match=named):
        plan_model(write_folder(tmp_path, SMALL | changes), **options)


@pytest.mark.parametrize(("name", "content"), [("config.json", b"{"), ("config.json", b"[]"), ("a.safetensors", b"v1")])
def test_a_damaged_file_is_named(name, content, tmp_path):
    (write_folder(tmp_path, SMALL) / name).write_bytes(content)
    with pytest.raises(TunegenError, match=name):
        plan_model(tmp_path)


def test_a_hub_name_fetches_no_weights(tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **options: asked.append(options) or tmp_path)
    monkeypatch.setattr(hub, "get_safetensors_metadata", None)
    write_folder(tmp_path, SMALL)
    assert shapes(plan_model("owner/model")) == ATTENTION | MLP
    assert all(pattern.endswith(".json") for pattern in asked[0]["allow_patterns"])
    with pytest.raises(TunegenError, match=r"no config\.json"):
        plan_model("./missing")


def test_the_command_says_why_nothing_is_served(tmp_path, capsys):
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    write_folder(tmp_path, SMALL | {"model_type": "gpt_oss", "quantization_config": quantization})
    with pytest.raises(SystemExit):
        main(["tune", "--model", str(tmp_path), "--dry-run"])
    out, err = capsys.readouterr()
    assert not out and "mixture of experts" in err and err.endswith("There is nothing to tune.\n")


@pytest.mark.parametrize(
    ("name", "kind", "joined_qkv", "count"),
    [
        ("llama-3.1-8b", ("int4", 128, False, "bfloat16"), (6144, 4096), 6),
        ("qwen3-4b", ("int4", 128, False, "bfloat16"), (6144, 2560), 7),
        ("hunyuan-7b-gptq", ("int4", 128, False, "bfloat16"), (6144, 4096), 6),
        ("wizard-vicuna-30b-gptq", ("int4", -1, False, "float16"), (19968, 6656), 5),
        ("minimax-m2-awq", ("int4", 128, True, "float16"), (8192, 3072), 4),
        ("command-r7b-ct-w4a16", ("int4", 128, False, "bfloat16"), (6144, 4096), 6),
        ("command-a-ct-nvfp4", ("nvfp4", 16, False, "bfloat16"), (14336, 12288), 6),
        ("qwen3-235b-a22b-nvfp4", ("nvfp4", 16, False, "bfloat16"), (9216, 4096), 4),
    ],
)
def test_real_configs(name, kind, joined_qkv, count):
    plan = plan_model(shared_folder("configs") / name)
    assert {(p.format, p.group_size, p.zero_point, p.dtype) for p in plan.problems} == {kind}
    assert joined_qkv in shapes(plan) and len(shapes(plan)) == count
    assert ("experts" in plan.notes[-1]) == (count == 4)
