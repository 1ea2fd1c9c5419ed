"""`Experts` against a loop over tokens and slots that knows nothing of its packing, on the CPU and on a GPU."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from support.experts import Layer, assert_close, constant_weight, route

import tunegen
from tunegen.weights.weight import pack

both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@both_devices
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zero_point": True, "group_size": 32, "dtype": torch.float16},
        {"format": "nvfp4", "activation": "gelu_tanh", "intermediate": 704},
        {"format": "mxfp4", "activation": "gpt_oss", "limit": 0.5, "bias": True, "hidden": 200, "intermediate": 96},
        {"gated": False, "activation": "relu2", "bias": True, "intermediate": 100, "group_size": -1},
        {"reordered": True, "bias": True, "group_size": 64},
        {"intermediate": 704},
    ],
    ids=str,
)
def test_each_kind_of_layer_matches(device, options):
    layer = Layer(device, **options)
    for tokens in (1, 33):
        layer.check(*layer.inputs(tokens))


@both_devices
def test_experts_with_no_tokens(device):
    layer = Layer(device)
    x, ids, shares = layer.inputs(33)
    layer.check(x, torch.where(ids % 2 == 0, 2, 5), shares)
    assert layer.module(x[:0], ids[:0], shares[:0]).shape == (0, 512)
    wide = Layer(device, experts=256, hidden=64, intermediate=64)
    wide.check(*wide.inputs(1, top_k=8))


@both_devices
@pytest.mark.parametrize("tokens", [255, 256, 257, 4097])
def test_every_token_may_go_to_one_expert(device, tokens):
    layer = Layer(device, hidden=128, intermediate=64)
    x, ids, shares = layer.inputs(tokens, top_k=1)
    layer.check(x, ids.fill_(7), shares)


@pytest.mark.gpu
def test_no_count_is_lost_between_blocks_of_tokens():
    layer = Layer("cuda", experts=512, hidden=64, intermediate=64)
    layer.check(*layer.inputs(1025, top_k=10))


@both_devices
@pytest.mark.parametrize("nowhere", [-1, 8, 9, 2**32 + 3])
def test_an_id_that_names_no_expert_adds_nothing(device, nowhere):
    layer = Layer(device)
    x, ids, shares = layer.inputs(8)
    x[5:], shares[5:], ids[5:], ids[0, 1], shares[0, 1] = math.nan, math.nan, nowhere, nowhere, math.nan
    y = layer.module(x, ids, shares)
    assert not y[5:].any()
    assert_close(y[:5], layer.reference(x[:5], ids[:5], shares[:5]))
    assert not layer.module(x, ids.fill_(nowhere), shares).any()


@both_devices
def test_two_ranks_with_expert_maps_add_up(device):
    layer = Layer(device)
    x, ids, shares = layer.inputs(17)
    total = 0
    for rank in range(2):
        own = tunegen.Experts(*(weights[rank::2] for weights in (layer.gate, layer.up, layer.down)))
        total += own(x, torch.where(ids % 2 == rank, ids // 2, -1), shares).float()
    assert_close(total, layer.reference(x, ids, shares))


@both_devices
def test_repeated_ids_count_each_time_and_a_nan_stays_in_its_row(device):
    layer = Layer(device)
    x, ids, shares = layer.inputs(16, top_k=8)
    ids[:2], shares[0] = 0, 1 / 8
    x[1] = shares[1] = math.nan
    y = layer.module(x, ids, shares)
    assert_close(y[:1], layer.reference(x[:1], ids[:1, :1], torch.ones_like(shares[:1, :1])))
    assert y[1].isnan().all()
    assert_close(y[2:], layer.reference(x[2:], ids[2:], shares[2:]))


@both_devices
@pytest.mark.parametrize("types", [(torch.int32, torch.bfloat16), (torch.int64, torch.float16)])
def test_shares_multiply_the_output_and_are_not_normalised(device, types):
    layer = Layer(device)
    x, ids, _ = layer.inputs(4)
    layer.check(x, ids.to(types[0]), torch.tensor([[1.5, 0.25]], device=device, dtype=types[1]).expand(4, 2))


@pytest.mark.gpu
def test_offsets_of_pairs_pass_32_bits():
    layer = Layer("cuda", hidden=4096, intermediate=128)
    x, ids, shares = layer.inputs(66000, top_k=8)
    rows = [0, 65535, 65536, 65999]
    assert_close(layer.module(x, ids, shares)[rows], layer.reference(x[rows], ids[rows], shares[rows]))


@pytest.mark.gpu
def test_offsets_of_experts_pass_32_bits():
    layer = Layer("cuda", experts=4, hidden=4096, intermediate=1024)
    source = [{0: 1, 512: 2, 519: 3}.get(expert, 0) for expert in range(520)]
    large = tunegen.Experts(*([weights[i] for i in source] for weights in (layer.gate, layer.up, layer.down)))
    for tokens in (3, 300):
        x, _, shares = layer.inputs(tokens, top_k=1)
        small = torch.arange(tokens, device="cuda")[:, None] % 3
        ids = torch.tensor([0, 512, 519], device="cuda")[small]
        assert_close(large(x, ids, shares), layer.reference(x, small + 1, shares))


def activation_of(device, gate, up, **options):
    """Through biases on weights of zero, and a `down` that takes the mean."""
    zero, mean = [constant_weight(0, device)], [constant_weight(1 / 64, device)]
    biases = {name: torch.full((1, 64), value) for name, value in (("gate_bias", gate), ("up_bias", up))}
    module = tunegen.Experts(zero, zero, mean, **biases, **options)
    x, ids = torch.ones(1, 64, device=device).bfloat16(), torch.zeros(1, 1, device=device).int()
    return float(module(x, ids, torch.ones(1, 1, device=device))[0, 0])


@both_devices
@pytest.mark.parametrize(
    ("gate", "up", "options", "expected"),
    [
        (20.0, 30.0, {"limit": 10}, 99.995),
        (20.0, -30.0, {"limit": 10}, -99.995),
        (-20.0, 5.0, {"limit": 10}, -2.06e-7),
        (20.0, 30.0, {"limit": 7}, 48.955),
        (20.0, 30.0, {}, 600),
        (20.0, 30.0, {"limit": 0}, 600),
        (2.0, -0.5, {"activation": "gpt_oss", "limit": 7}, 0.968),
    ],
)
def test_a_limit_clamps_the_gate_only_from_above(device, gate, up, options, expected):
    assert activation_of(device, gate, up, **options) == pytest.approx(expected, rel=0.01)


@both_devices
def test_the_down_bias_is_multiplied_by_the_share(device):
    zeros = [constant_weight(0, device)] * 4
    module = tunegen.Experts(zeros, zeros, zeros, "gpt_oss", down_bias=torch.ones(4, 64))
    ids, shares = torch.arange(4, device=device)[None], torch.full((1, 4), 0.25, device=device)
    assert module(torch.ones(1, 64, device=device).bfloat16(), ids, shares).eq(1).all()


@both_devices
def test_each_gate_and_up_keeps_its_own_global_scale(device):
    layer = Layer(device, format="nvfp4")
    for expert, weight in enumerate(layer.up):
        codes, scales, _, global_scale, _ = weight.unpack()
        layer.up[expert] = pack("nvfp4", 16, codes, scales, None, global_scale * (1, 1.25, 10, 0.1)[expert % 4])
    layer.check(*layer.inputs(16))


def test_experts_that_differ_in_zero_points_and_scale_types_are_joined():
    layer = Layer("cpu")
    layer.down[3] = tunegen.quantize(torch.randn(512, 256).half() / 16, zero_point=True)
    layer.check(*layer.inputs(16))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 256])
def test_a_graph_is_right_for_any_later_routing(tokens):
    layers, pool = [Layer("cuda"), Layer("cuda")], torch.cuda.graph_pool_handle()
    x, ids, shares = layers[0].inputs(tokens)
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in layers], []
    for layer, graph in zip(layers, graphs, strict=True):
        layer.module(x, ids, shares)
        with torch.cuda.graph(graph, pool=pool):
            outputs.append(layer.module(x, ids, shares))
    for routing in (ids * 0, route(tokens, 8, 2, "cuda")[0], torch.where(torch.rand_like(shares) < 0.5, -1, ids)):
        ids.copy_(routing)
        for layer, graph, output in zip(layers, graphs, outputs, strict=True):
            graph.replay()
            assert torch.equal(output, layer.module(x, ids, shares))


@both_devices
def test_it_compiles_whole_for_any_count_of_tokens(device):
    layer = Layer(device, bias=True, limit=1)
    compiled = torch.compile(layer.module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 40):
        inputs = layer.inputs(tokens)
        assert torch.equal(compiled(*inputs), layer.module(*inputs))


@both_devices
@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_reach_x_and_the_shares(device, compiles):
    layer = Layer(device, bias=True)
    x, ids, shares = layer.inputs(5)
    inputs = [x.requires_grad_(), shares.requires_grad_()]
    module = torch.compile(layer.module, fullgraph=True, backend="aot_eager") if compiles else layer.module
    ours, expected = (torch.autograd.grad(f(x, ids, shares).sum(), inputs) for f in (module, layer.reference))
    for gradient, right in zip(ours, expected, strict=True):
        assert_close(gradient, right)


def test_state_dicts_pickles_and_copies_give_the_same_layer():
    layer = Layer("cpu", bias=True, reordered=True, limit=2)
    inputs, state = layer.inputs(4), load(save(layer.module.state_dict()))
    other = Layer("cpu", format="mxfp4").module
    other.load_state_dict(state)
    torch.save(layer.module, pickled := io.BytesIO())
    twins = [other, tunegen.Experts.from_state(state), copy.deepcopy(layer.module).float()]
    for twin in (*twins, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert torch.equal(twin(*inputs), layer.module(*inputs))


def test_a_state_dict_and_a_pickle_of_version_1_give_what_they_gave():
    samples = Path(__file__).parents[1] / "samples"
    saved, module = torch.load(samples / "experts_v1.pt", weights_only=False), Layer("cpu", 3, 72, 40).module
    module.load_state_dict(load_file(samples / "experts_v1.safetensors"))
    for each in (module, saved["module"]):
        torch.testing.assert_close(each(*saved["inputs"]), saved["y"])


def test_changing_the_dtype_leaves_the_packed_tensors():
    module = Layer("cpu", bias=True, format="nvfp4").module.half()
    assert (module.up_row_scales.dtype, module.up_bias.dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("down_groups"), "down_groups must be uint8"),
        (lambda state: state["order"].zero_(), "not a permutation"),
        (lambda state: state["_extra_state"][12].fill_(ord("9")), "version 9"),
        (lambda state: state["_extra_state"].zero_(), "damaged"),
        (lambda state: state.update(Layer("cpu", experts=2, reordered=True).module.state_dict()), "2 of 512 x 256"),
    ],
)
def test_a_bad_state_is_refused_before_anything_is_written(change, message):
    module, state = Layer("cpu").module, Layer("cpu", reordered=True).module.state_dict()
    before = module.up_codes.clone()
    change(state)
    with pytest.raises(tunegen.TunegenError, match=message):
        module.load_state_dict(state)
    assert torch.equal(module.up_codes, before)


def test_what_cannot_be_a_layer_is_refused_by_name():
    layer, shuffled = Layer("cpu"), Layer("cpu", reordered=True)
    gate, up, down = layer.gate, layer.up, layer.down
    for arguments, message in [
        ((gate, up, down[:7]), "down has 7 experts"),
        ((gate, up, up), r"down\[0\] must be \[512, 256\]"),
        ((gate, up[0], down), "up must be a list"),
        ((gate, up, Layer("cpu", group_size=32).down), "one group_size"),
        ((shuffled.gate, up, down), "same order"),
        ((gate, up, down, "swish"), "activation must be one of"),
        ((None, up, down, "gpt_oss"), "needs a gate"),
        ((gate, up, down, "silu", -1), "limit must be"),
        ((gate, up, down, "silu", None, torch.zeros(8, 512)), r"gate_bias must be \[8, 256\]"),
    ]:
        with pytest.raises(tunegen.TunegenError, match=message):
            tunegen.Experts(*arguments)


def test_a_bad_call_is_refused_by_name():
    layer = Layer("cpu")
    x, ids, shares = layer.inputs(4)
    for arguments, message in [
        ((x[:, :64], ids, shares), r"\[tokens, 512\]"),
        ((x, ids.float(), shares), "ids must be int32 or int64"),
        ((x, ids[:3], shares), r"ids must be int64 \[4, 2\]"),
        ((x, ids.repeat(1, 17), shares.repeat(1, 17)), "top_k must be a whole number from 1 to 32"),
    ]:
        with pytest.raises(tunegen.TunegenError, match=message):
            layer.module(*arguments)
