import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunegen import TunegenError
from tunegen.checkpoints import patterns
from tunegen.checkpoints.patterns import Ending, Glob, Part, Pattern, PatternIndex, Regex
from tunegen.checkpoints.quantization import Quantization

NUMBERS = st.sampled_from(["1", "2", "11", "12", "21", "012", "12345"])
TEXTS = {
    Pattern: ["a.%s.b.%s"],
    Part: ["%s.b.%s", "%s%s"],
    Ending: ["%s.b.%s"],
    Glob: ["a.%s.b.%s", "a.%s*%s", "a.[%s].b.%s", "*%s?b.%s"],
    Regex: [r"a\.%s\.b\.%s$", r".*.%s.*%s", r"a\.%s?\.b\.%s", r"a.%s.b|a.%s.b", r"a\.(%s|%s)\.b", r"(?!a.%s.)a.%s."],
}
PATTERNS = st.builds(
    lambda form, a, b: form[0](form[1] % (a, b)),
    st.sampled_from([(kind, text) for kind, texts in TEXTS.items() for text in texts]),
    NUMBERS,
    NUMBERS,
)


@given(st.lists(PATTERNS, max_size=6))
def test_the_index_finds_what_trying_each_pattern_finds(listed):
    index = PatternIndex(listed)
    for module in (f"a.{a}.b.{b}" for a in NUMBERS.elements for b in NUMBERS.elements):
        assert index.first_match(module) == next((i for i, each in enumerate(listed) if each.matches(module)), None)


@pytest.mark.parametrize(
    ("kind", "form"),
    [(Pattern, "layers.%d.gate"), (Part, "s.%d.gate"), (Glob, "layers.%d.gate*"), (Regex, r".*layers\.%d\.(gate|x)$")],
)
def test_a_lookup_does_not_try_the_entries_of_other_layers(kind, form, monkeypatch):
    index, tried = PatternIndex([kind(form % layer) for layer in range(1000)]), []
    monkeypatch.setattr(kind, "matches", lambda self, module: tried.append(self))
    assert index.first_match("layers.789.up") is None
    assert len(tried) == 6  # 7, 8, 9, 78, 89 and 789


def test_a_regular_expression_that_backtracks_ends_or_is_refused(monkeypatch):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.05)
    quantization = Quantization({"quant_method": "gptq", "dynamic": {r"-:(.|..|...)*\1\1[!?]": {}}})
    for _ in range(2):
        with pytest.raises(TunegenError, match=r"too long, above all '\(\.\|"):
            quantization.declared("model.language_model.layers.10.self_attn.q_proj" * 3)


@pytest.mark.parametrize("text", ["(", "((a{999}){999}){999}", "(" * 5000 + ")" * 5000])
def test_a_regular_expression_that_cannot_be_compiled_is_refused(text):
    with pytest.raises(TunegenError, match="regular expression"):
        Regex(text)


def test_a_config_can_be_sent_to_another_process():
    sent = Quantization({"quant_method": "gptq", "dynamic": {"-:.*up": {}, ".*down": {"bits": 3}}})
    quantization = pickle.loads(pickle.dumps(sent))
    assert quantization.declared("a.up") is None and quantization.declared("a.gate").format == "int4"
    with pytest.raises(TunegenError, match="3-bit"):
        quantization.declared("a.down")
