import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import sample
from torch.utils._python_dispatch import TorchDispatchMode

import tunegen
from tunegen import TunegenError

SAMPLES = Path(__file__).parents[1] / "samples"
CASE = sample("gptq", n=16, k=64, group=32, scattered=True)
BIAS = torch.arange(16).half()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()


def other_layer():
    return tunegen.Linear(tunegen.quantize(normal(16, 64), "nvfp4"), -BIAS)


def assert_is_the_case(layer):
    x = normal(3, 64)
    assert layer.weight.dequantize().equal(CASE.expected)
    torch.testing.assert_close(layer(x), (x.float() @ CASE.expected.T + BIAS).half())


@pytest.fixture
def layer():
    return tunegen.Linear(CASE.load(), BIAS)


def test_copies_and_pickles_work_and_share_nothing(layer):
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    weights = [copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight))]
    layer.codes.zero_()
    for each in [*copies, *(tunegen.Linear(w, BIAS) for w in weights)]:
        assert_is_the_case(each)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_its_own_format(layer, assign, tmp_path):
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    other = other_layer().to("meta") if assign else other_layer()
    other.load_state_dict(load_file(tmp_path / "layer.safetensors"), assign=assign)
    assert_is_the_case(other)
    layer.load_state_dict(other_layer().state_dict())
    assert layer.weight.dequantize().equal(other_layer().weight.dequantize())


def test_loading_keeps_addresses_and_spares_the_weight_that_built_the_layer(layer):
    another = sample("gptq", n=16, k=64, group=32, scattered=True, seed=1)
    target = tunegen.Linear(w := another.load(), torch.zeros(16).half())
    address = target.codes.data_ptr()
    target.load_state_dict(layer.state_dict())
    assert_is_the_case(target)
    assert target.codes.data_ptr() == address and w.dequantize().equal(another.expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda state: {key: value.half() for key, value in state.items()}, "vector of bytes"),
        (lambda state: state | {"row_scales": state["row_scales"].half()}, "row_scales must be float32"),
        (lambda state: state | {"order": state["order"] + 1}, "permutation"),
        (lambda state: state | {"_extra_state": state["_extra_state"][1:]}, "damaged"),
        (lambda state: state | {"_extra_state": torch.tensor(list(b'{"version": 2}')).byte()}, "version 2"),
        (lambda state: {key: value for key, value in state.items() if key != "_extra_state"}, "lacks _extra_state"),
        (lambda state: tunegen.Linear(tunegen.quantize(normal(15, 64))).state_dict(), r"\[15, 64\]"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(layer, change, named):
    with pytest.raises(TunegenError, match=named):
        layer.load_state_dict(change(layer.state_dict()))
    assert_is_the_case(layer)


def test_version_1_stays_readable():
    layer = other_layer()
    layer.load_state_dict(load_file(SAMPLES / "linear_v1.safetensors"))
    weight, pickled_layer = torch.load(SAMPLES / "weight_and_linear_v1.pt", weights_only=False)
    for each in (layer, pickled_layer, tunegen.Linear(weight, BIAS)):
        assert_is_the_case(each)


def test_a_weight_is_read_by_torchs_safe_loader(layer, tmp_path):
    torch.save({"up": layer.weight}, tmp_path / "weights.pt")
    assert torch.load(tmp_path / "weights.pt", weights_only=True)["up"].dequantize().equal(CASE.expected)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", torch.float16])
def test_a_weight_names_a_device_that_it_cannot_move_to(layer, device):
    with pytest.raises(TunegenError, match=str(device)):
        layer.weight.to(device)


def test_a_newer_pickle_is_refused(layer):
    for thing in (layer, layer.weight):
        with pytest.raises(TunegenError, match="version 9"):
            pickle.loads(pickle.dumps(thing).replace(b'"version": 1', b'"version": 9'))


def test_changing_dtype_leaves_the_packed_tensors_alone():
    case = sample("modelopt")
    layer = tunegen.Linear(case.load({"weight_scale_2": torch.tensor(1e-9 / 3)}), torch.ones(24))
    before = copy.deepcopy(dict(layer.named_buffers()))
    layer.half().to(torch.bfloat16).double().type(torch.float16)
    torch.testing.assert_close(dict(layer.named_buffers()), before, rtol=0, atol=0)
    assert layer.bias.dtype == torch.float16 and layer.to("meta", torch.bfloat16).row_scales.dtype == torch.float32


def test_whatever_writes_packed_tensors_ends_in_a_synchronisation(layer, monkeypatch):
    settled = []
    for module in ("tunegen.models.layer", "tunegen.weights.weight"):
        monkeypatch.setattr(f"{module}.synchronize", settled.append)
    for change in (layer.cpu, lambda: copy.deepcopy(layer), lambda: layer.load_state_dict(layer.state_dict())):
        settled.clear()
        change()
        assert set(settled) == {torch.device("cpu")}


def test_the_module_follows_the_dtype_of_its_input(layer):
    for dtype in (torch.bfloat16, torch.float32):
        x = normal(3, 64).to(dtype)
        torch.testing.assert_close(layer(x), (x.float() @ CASE.expected.T + BIAS).to(dtype), rtol=0.01, atol=0.01)


def test_eager_calls_skip_the_dispatcher_and_traced_ones_do_not(layer):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **kwargs or {})

    seen = set()
    with Recorder():
        tunegen.linear(normal(1, 64), layer.weight), layer(normal(1, 64))
    assert seen and torch.ops.tunegen.linear.default not in seen
    exported = torch.export.export(layer, (normal(2, 64),), strict=False)
    assert [node.target for node in exported.graph.nodes if node.op == "call_function"] == [
        torch.ops.tunegen.linear.default
    ]


def test_the_op_keeps_torchs_contract():
    w = CASE.load()
    x, bias = normal(64, 3).T.requires_grad_(), BIAS.clone().requires_grad_()
    results = torch.library.opcheck(torch.ops.tunegen.linear, (x, bias, w.layout_text, *w.tensors.values()))
    assert set(results.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_m(layer):
    graphs, w = [], layer.weight

    def both(x):
        return tunegen.linear(x, w, BIAS), layer(x)

    compiled = torch.compile(both, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    for m in (256, 8, 300, 1):
        assert all(y.equal(layer(normal(m, 64))) for y in compiled(normal(m, 64)))
        assert len(graphs) == 1 + (m == 1)  # torch sets a size of one apart


def test_linear_may_first_be_touched_inside_a_compiled_function():
    code = """
import torch, tunegen
w, x = tunegen.quantize(torch.randn(16, 64)), torch.randn(3, 64).half()
y = torch.compile(lambda x: tunegen.linear(x, w), backend="aot_eager", fullgraph=True, dynamic=True)(x)
assert y.equal(tunegen.linear(x, w))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=SAMPLES.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64)])
def test_gradients_are_those_of_the_dense_weight(shape):
    x, bias, upstream = normal(*shape).requires_grad_(), BIAS.clone().requires_grad_(), normal(*shape[:-1], 16)
    got = torch.autograd.grad(tunegen.linear(x, CASE.load(), bias), (x, bias), upstream)
    expected = torch.autograd.grad((x.float() @ CASE.expected.T + bias).half(), (x, bias), upstream)
    torch.testing.assert_close(got, expected)


def test_a_weight_without_data_is_not_taken_for_one_with():
    with pytest.raises(TunegenError, match="w is on meta"):
        tunegen.linear(normal(1, 64).requires_grad_(), CASE.load().to("meta"))
