import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tunegen.errors import InvalidValue
from tunegen.weights import versions
from tunegen.weights.buffers import SAVED_LAYOUT
from tunegen.weights.versions import Converter, read_layout, write_layout
from tunegen.weights.weight import Weight, from_state, restore, saved_layout

STATE = load_file(Path(__file__).parents[1] / "samples" / "linear_v1.safetensors")
WEIGHT = from_state(STATE)
PICKLE = pickle.dumps(WEIGHT)


@pytest.fixture
def release(monkeypatch):
    """Makes this a later release."""

    def become(version, converters):
        monkeypatch.setattr(versions, "VERSION", version)
        monkeypatch.setattr(versions, "CONVERTERS", converters)
        read_layout.cache_clear(), write_layout.cache_clear()

    yield become
    read_layout.cache_clear(), write_layout.cache_clear()


def test_raising_the_version_does_not_refuse_older_files(release):
    release(2, {})
    for weight in (from_state(STATE), pickle.loads(PICKLE)):
        assert weight.dequantize().equal(WEIGHT.dequantize())
        assert '"version": 2' in weight.layout_text


def test_converters_run_in_turn_from_the_saved_version(release):
    def on_codes(change):
        return Converter(tensors=lambda fields, tensors: [change(tensors[0]), *tensors[1:]])

    shorter = Converter(fields=lambda fields: fields | {"n": fields["n"] - 1})
    release(4, {1: on_codes(lambda codes: codes // 2), 2: shorter, 3: on_codes(lambda codes: codes + 1)})
    for weight in (from_state(STATE), pickle.loads(PICKLE)):
        assert weight.tensors["codes"].equal(STATE["codes"] // 2 + 1)
        assert weight.layout == saved_layout(STATE[SAVED_LAYOUT]) and weight.layout.n == WEIGHT.layout.n - 1
    third = restore(WEIGHT.layout_text.replace('"version": 1', '"version": 3'), *WEIGHT.tensors.values())
    assert third.tensors["codes"].equal(STATE["codes"] + 1) and third.layout == WEIGHT.layout


def test_unconverted_tensors_never_reach_a_kernel(release):
    release(2, {})
    with pytest.raises(InvalidValue, match="version 1"):
        read_layout(WEIGHT.layout_text)


@pytest.mark.parametrize("version", ["0", "1.0", '"1"', "null"])
def test_a_version_that_never_was_is_damage(version):
    with pytest.raises(InvalidValue, match="damaged"):
        restore(WEIGHT.layout_text.replace('"version": 1', f'"version": {version}'), *WEIGHT.tensors.values())


def test_the_name_that_pickles_hold_stays():
    assert b"tunegen.weights.weight\nrestore" in pickle.dumps(WEIGHT, protocol=2)
    assert torch.equal(pickle.loads(PICKLE).dequantize(), WEIGHT.dequantize())


def test_a_weight_is_made_from_its_tensors_by_name():
    assert Weight(WEIGHT.layout, **WEIGHT.tensors).dequantize().equal(WEIGHT.dequantize())
