import json
import struct
import sys
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import FP4, INT4, LLAMA, compressed, dense_model, packed_model, shared_folder, write_folder
from support.models import GEMMA4, LINEAR_ATTENTION, MIXTURES, dense_mixture, mixture_config, named, packed_experts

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
    return {(problem.n, problem.k) for problem in plan.problems if problem.op.name != "moe"}


def mixtures(plan):
    """Experts, top k, hidden, intermediate and activation."""
    return {tuple(p.fields.values())[1:6] for p in plan.problems if p.op.name == "moe"}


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


@pytest.mark.parametrize("installed", [None, SimpleNamespace(__version__="4.57.1")])
def test_the_common_decoders_are_planned_without_transformers(installed, tmp_path, monkeypatch):
    plans = [planned(tmp_path, GPTQ, tp=2), planned(tmp_path, None, SMALL | {"model_type": "mixtral"})]
    monkeypatch.setitem(sys.modules, "transformers", installed)
    assert planned(tmp_path, GPTQ, tp=2) == plans[0]
    mixtral = planned(tmp_path, None, SMALL | {"model_type": "mixtral"})
    assert shapes(mixtral) == shapes(plans[1]) and "tunegen[models]" in mixtral.notes[-1]


@pytest.mark.parametrize(
    "changes",
    [{"model_type": None, "architectures": ["LlamaForCausalLM"]}, {"hidden_size": "512"}, {"rms_norm_eps": "small"}],
)
def test_a_config_that_transformers_would_refuse_is_still_planned(changes, tmp_path):
    assert shapes(planned(tmp_path, GPTQ, SMALL | changes)) == ATTENTION | MLP


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gptj", "opt", "phi", "starcoder2"])
def test_any_architecture_of_transformers_is_planned_from_its_config(kind, tmp_path):
    config = dense_model(model_type=kind, ffn_dim=256, n_inner=256).config.to_diff_dict()
    plan = planned(tmp_path, GPTQ | {"group_size": 32}, config, tp=2)
    assert {(128, 128), (128, 64)} <= shapes(plan) and not plan.notes[-1].startswith("not served")


def test_linear_attention_is_shared_out_and_joined(tmp_path):
    plan = planned(tmp_path, None, LLAMA | LINEAR_ATTENTION | {"model_type": "qwen3_5_text"}, group_size=32, tp=2)
    rows = {name.rpartition("_")[2]: p.n for name, p in plan.layers.items() if "in_proj" in name}
    assert rows == {"qkv": 128, "z": 64, "a": 4, "b": 4, "qkvz": 192, "ba": 8}
    assert "128 x 128 int4 group_size=32 float16: linear_attn.in_proj_qkv" in "\n".join(plan.notes)


def test_latent_attention_keeps_its_first_projections_whole(tmp_path):
    layers = planned(tmp_path, None, mixture_config("deepseek_v3"), group_size=32, tp=2).layers
    found = {name.rpartition(".")[2]: (p.n, p.k) for name, p in layers.items() if ".0.self_attn" in name}
    whole = {"q_a_proj": (64, 128), "kv_a_proj_with_mqa": (48, 128), "fused_qkv_a_proj": (112, 128)}
    assert found == whole | {"q_b_proj": (64, 64), "kv_b_proj": (96, 32), "o_proj": (128, 64)}


def test_blocks_may_differ_in_their_key_value_heads(tmp_path):
    config = LLAMA | GEMMA4 | {"model_type": "gemma4_text", "global_head_dim": 64}
    config |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    layers = planned(tmp_path, None, config, group_size=32, tp=2).layers
    assert [layers[f"model.layers.{block}.self_attn.k_proj"].n for block in (0, 1)] == [32, 64]


def test_a_layers_variants_are_those_that_it_is_served_with(tmp_path):
    config, tensors, _ = packed_model("gptq", model=dense_model(model_type="qwen2"), scattered=True)
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(256)
    layers, model = plan_model(write_folder(tmp_path, config, tensors)).layers, tunegen.load_model(tmp_path)
    assert all([layers[name]] == model.get_submodule(name).problems("float16") for name in named(model, tunegen.Linear))
    joined = layers["model.layers.0.self_attn.qkv_proj"]
    assert (joined.n, joined.bias, joined.reordered, joined.scale_type) == (256, True, True, "float16")


@pytest.mark.parametrize("kind", MIXTURES)
def test_the_experts_planned_are_those_that_a_loaded_model_poses(kind, tmp_path):
    twin = dense_mixture(kind)
    config, tensors = packed_experts(twin, "pack-quantized", group=32)
    model, posed = tunegen.load_model(write_folder(tmp_path / "whole", config, tensors)), set()
    for name in named(model, tunegen.Experts):
        model.get_submodule(name).register_forward_pre_hook(
            lambda experts, inputs: posed.add(str(experts.problem(1, inputs[1].shape[1], inputs[0].dtype)))
        )
    model(torch.tensor([[5]]))
    for folder in (tmp_path / "whole", write_folder(tmp_path / "bare", config)):
        assert {str(p) for p in plan_model(folder).problems if p.op.name == "moe" and p.m == 1} == posed != set()


@pytest.mark.parametrize(("width", "tp"), [(512, 1), (512, 2), (1024, 8), (704, 1), (768, 4), (768, 8)])
def test_each_device_has_whole_groups_of_every_expert(width, tp, tmp_path):
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_experts": 256, "num_experts_per_tok": 8}
    plan = planned(tmp_path, GPTQ, mixture_config("qwen3_moe", moe_intermediate_size=width, **sizes), tp=tp)
    if width == 768:
        assert (
            not mixtures(plan)
            and f"width = {width // tp}, which cuts through a group (group size 128)" in plan.notes[-1]
        )
    else:
        assert mixtures(plan) == {(256, 8, 2048, width // tp, "silu")}


def test_a_skip_list_may_use_the_names_of_a_models_release_or_of_transformers(tmp_path):
    for block in ("block_sparse_moe", "mlp"):
        assert not mixtures(planned(tmp_path, AWQ | {"modules_to_not_convert": [block]}, mixture_config("mixtral")))
    assert mixtures(planned(tmp_path, AWQ | {"modules_to_not_convert": ["gate"]}, mixture_config("mixtral")))


def test_planning_opens_a_file_once_and_examines_each_kind_of_layer_once(tmp_path, monkeypatch):
    from tunegen.checkpoints import folder, stored

    calls = []
    for module, name in ((folder, "safe_open"), (stored, "read_layer")):
        call = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, call=call: calls.append(name) or call(*given))
    config, tensors, _ = packed_model("pack-quantized", model=dense_model(num_hidden_layers=10))
    plan_model(write_folder(tmp_path, config, tensors, shards=2))
    assert (calls.count("safe_open"), calls.count("read_layer")) == (2, 4)


@pytest.mark.parametrize("key", ["a.weight", "a.weight_shape"])
@pytest.mark.parametrize("shape", [[0, 2**63 + 5], [0, 2**62, 2**62]])
def test_a_shape_that_torch_cannot_hold_is_refused(key, shape, tmp_path):
    header = json.dumps({key: {"dtype": "I64", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (write_folder(tmp_path, SMALL) / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    for read in (plan_model, tunegen.load_model):
        with pytest.raises(TunegenError, match=f"{key} has an impossible shape|safetensors"):
            read(tmp_path)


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
        ({"model_type": "unheard_of"}, {}, "unheard_of"),
        ({"quantization": {"bits": 4, "group_size": 64}}, {}, "MLX"),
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
    quantization = AWQ | {"modules_to_not_convert": ["self_attn"]}
    write_folder(tmp_path, mixture_config("mixtral", hidden_act="mish", quantization_config=quantization))
    with pytest.raises(SystemExit):
        main(["tune", "--model", str(tmp_path), "--dry-run"])
    out, err = capsys.readouterr()
    assert not out and "MishActivation is not served" in err and err.endswith("There is nothing to tune.\n")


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


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("deepseek-v3.1-nvfp4", (256, 8, 7168, 2048, "silu")),
        ("gemma-4-26b-a4b-nvfp4", (128, 8, 2816, 704, "gelu_tanh")),
        ("gpt-oss-20b", (32, 4, 2880, 2880, "gpt_oss")),
        ("kimi-k2.5", (384, 8, 7168, 2048, "silu")),
        ("minimax-m2-awq", (256, 8, 3072, 1536, "silu")),
        ("qwen3-235b-a22b-nvfp4", (128, 8, 4096, 1536, "silu")),
        ("qwen3-30b-a3b", (128, 8, 2048, 768, "silu")),
        ("qwen3.6-35b-a3b-nvfp4", (256, 8, 2048, 512, "silu")),
    ],
)
def test_real_mixtures(name, experts, tp):
    plan = plan_model(shared_folder("configs") / name, tp)
    assert mixtures(plan) == {(*experts[:3], experts[3] // tp, experts[4])}
    assert not plan.notes[-1].startswith("not served")


@pytest.mark.parametrize("name", ["qwen3.6-27b-nvfp4", "qwen3.6-35b-a3b-nvfp4"])
def test_real_configs_that_mix_4_and_8_bits_are_planned_whole(name):
    folder = shared_folder("configs") / name
    listed = json.loads((folder / "config.json").read_text())["quantization_config"]["quantized_layers"]
    plan = plan_model(folder)
    formats = {module: problem.format for module, problem in plan.layers.items()}
    assert not plan.notes[-1].startswith("not served")
    assert (
        formats.items()
        >= {module: "fp8" if each["quant_algo"] == "FP8" else "nvfp4" for module, each in listed.items()}.items()
    )


@pytest.mark.parametrize(
    ("dynamic", "changes", "options", "named"),
    [
        (r"-:(.|..|...)*\1\1[!?]", {}, {}, "take too long"),
        (r"-:(?=.*experts)(.|..|...)*\1\1[!?]", {}, {}, "take too long"),
        ("-:a", {"num_hidden_layers": 5000}, {}, "from 1 to 1024"),
        ("-:a", {}, {"tp": 3}, "cannot share out"),
        ("-:a", {}, {"group_size": 7}, "group_size must be"),
        ("-:a", {}, {"activations": "fp4"}, "activations must be"),
    ],
)
def test_a_refusal_does_not_wait_for_transformers(dynamic, changes, options, named, tmp_path, monkeypatch):
    monkeypatch.setattr("tunegen.checkpoints.patterns.MOST_SECONDS", 0.05)
    monkeypatch.delattr("tunegen.checkpoints.skeleton.import_transformers")
    with pytest.raises(TunegenError, match=named):
        planned(tmp_path, GPTQ | {"dynamic": {dynamic: {}}}, SMALL | changes, **options)


def kinds(problems):
    return {(problem.op.name, problem.group_size, problem.fields.get("activations")) for problem in problems}


def test_activations_change_the_problems_of_those_layers_alone_whose_x_can_be_rounded(tmp_path):
    mixed = GPTQ | {"dynamic": {"+:.*o_proj": {"bits": 8}, "+:.*down_proj": {"group_size": 32}}}
    plan = planned(tmp_path, mixed, activations="int8")
    assert kinds(plan.problems) == {("w4a8", 128, "int8"), ("w8a16", 128, None), ("w4a16", 32, None)}
    assert "no kernel rounds x" not in plan.notes[0]
    assert "no kernel rounds x" in planned(tmp_path, GPTQ | {"group_size": 32}, activations="int8").notes[0]


def test_declared_activations_are_planned_for_vllm_beside_those_of_load_model_unless_others_are_asked_for(tmp_path):
    plan = planned(tmp_path, GPTQ | {"activation": "w4afp8"})
    assert kinds(plan.layers.values()) == {("w4a16", 128, None)}
    assert kinds(plan.declared.values()) == {("w4a8", 128, "fp8")}
    assert len(plan.problems) == 2 * 6 * 11
    assert kinds(plan_model(tmp_path, activations="int8").problems) == {("w4a8", 128, "int8")}


def test_a_saved_model_is_planned_with_the_activations_that_it_is_loaded_with(tmp_path):
    tunegen.quantize_model(dense_model(), activations="int8").save_pretrained(tmp_path)
    for asked in (None, "fp8"):
        layers = [each for each in tunegen.load_model(tmp_path, activations=asked).modules() if hasattr(each, "codes")]
        posed = {problem for layer in layers for problem in layer.problems("float16")}
        assert kinds(posed) == {("w4a8", 128, asked or "int8")}
        assert posed <= set(plan_model(tmp_path, activations=asked).layers.values())
