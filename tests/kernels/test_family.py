import pytest

from tunegen.errors import InvalidValue, TunegenError
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import PerRows, extent_at
from tunegen.kernels.templating import Illegal
from tunegen.ops import get_op, read_families
from tunegen.winners import defaults

HOPPER, ADA = Gpu.of_architecture("sm_90"), Gpu.of_architecture("sm_89")
PROBLEM = get_op("w4a16").problem(m=3, n=64, k=256)
CONFIG = {"BLOCK_N": 32, "FAST": False}
SPACE = """op = "w4a16"
[knobs.BLOCK_N]
values = [16, 32, 64, 128]
default = 128
[knobs.FAST]
values = [false, true]
"""
TEMPLATE = """{{ require(BLOCK_N <= N, "a block is wider than the layer") }}
{{ prefer(BLOCK_N > 16, "narrow blocks are slow") }}
{% set passes = [kernel("toy", ["x", "y", "m"], [N // BLOCK_N, per_rows(8)], 128)] %}
extern "C" __global__ void toy(const short* x, short* y, int m) {
  {{ mark("setup") }}
  // A comment.
  if ({{ FAST }}) asm("mov.b32 {%0, %1}, 0; // in a string" : "=h"(y[0]), "=h"(y[{{ M }}]));
}
"""


@pytest.fixture
def toy(tmp_path_factory):
    """Makes the family above, with one piece of its text replaced."""

    def make(old="", new=""):
        folder = tmp_path_factory.mktemp("family")
        assert old in SPACE + TEMPLATE
        (folder / "toy.toml").write_text(SPACE.replace(old, new))
        (folder / "toy.cu.j2").write_text(TEMPLATE.replace(old, new))
        return read_families(folder, folder)["toy"]

    return make


def test_a_template_gives_cpp_and_a_launch(toy):
    kernel = toy().render(PROBLEM, HOPPER, CONFIG)
    assert 'if (false) asm("mov.b32 {%0, %1}' in kernel.source
    assert "y[4]" in kernel.source  # the top of the bucket
    assert [extent_at(size, 17) for size in kernel.launch.passes[0].grid] == [2, 3, 1]
    assert [extent_at(PerRows(8, 2, most=5), m) for m in (8, 9, 99)] == [2, 4, 5]


def test_prefer_prunes_the_search_but_not_what_is_legal(toy):
    assert {config["BLOCK_N"] for config in toy().candidates(PROBLEM, HOPPER, promising=False)} == {16, 32, 64}
    assert {config["BLOCK_N"] for config in toy().candidates(PROBLEM, HOPPER, promising=True)} == {32, 64}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (CONFIG | {"BLOCK_N": 128}, "wider than the layer"),
        (CONFIG | {"BLOCK_N": "32; evil()"}, "BLOCK_N must be one of"),
        (CONFIG | {"BLOCK_N": 32.0}, "not 32.0"),
        (CONFIG | {"FAST": 1}, "FAST must be one of"),
        (CONFIG | {"N": 1}, "no knob 'N'"),
        ({"FAST": True}, "BLOCK_N"),
    ],
)
def test_only_a_legal_point_of_the_space_is_rendered(toy, config, reason):
    assert not toy().is_legal(PROBLEM, HOPPER, config)
    with pytest.raises(Illegal, match=reason):
        toy().render(PROBLEM, HOPPER, config)


@pytest.mark.parametrize("asks", ["shared_bytes=100 * 1024", "cluster=2", "dependent=true"])
def test_a_launch_cannot_ask_for_what_the_gpu_lacks(toy, asks):
    family = toy("128)]", f"128, {asks})]")
    assert family.is_legal(PROBLEM, HOPPER, CONFIG)
    assert not family.is_legal(PROBLEM, ADA, CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<= N", "<= TYPO", r"toy.cu.j2:1: .*TYPO"),
        ("{{ FAST }}", "{{ FAST }", r"toy.cu.j2:7"),
        ("N // BLOCK_N", "N / BLOCK_N", r"toy.cu.j2:3: .*whole numbers"),
        ("set passes", "set pases", "must set `passes`"),
        ('"y"', '"out"', "'out' is not one of x, codes"),
        ("default = 128", "default = 48", r"toy.toml:2: .*48"),
        ("[16, 32,", "[32, 32,", "listed twice"),
        ("[false, true]", "[nan]", r"toy.toml:5"),
        ("knobs.FAST", "knobs.fast", "capitals"),
        ('op = "w4a16"', "", "must name its op"),
        ("default = 128", "default = ", r"toy.toml:4"),
    ],
)
def test_a_mistake_in_a_family_is_located(toy, old, new, message):
    with pytest.raises(InvalidValue, match=message):
        toy(old, new).render(PROBLEM, HOPPER, CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("// A comment.", "/* Another,\n longer. */", True),
        ("int m) {", "int  m)\n{", True),
        ('{{ mark("setup") }}', "", True),
        ("y[0]", "y[1]", False),
        ("in a string", "in another string", False),
        ("128)]", "64)]", False),
    ],
)
def test_the_code_hash_follows_code_and_launch_alone(toy, old, new, same):
    before, after = (family.render(PROBLEM, HOPPER, CONFIG).code_hash for family in (toy(), toy(old, new)))
    assert (before == after) == same


def test_the_default_is_the_nearest_fitting_preset_or_else_the_closest_legal_config(toy, monkeypatch):
    def default(family, **fields):
        monkeypatch.setattr(defaults, "families_of", lambda op: {"toy": family})
        return defaults.default_config(PROBLEM.replace(**fields), HOPPER)[1]["BLOCK_N"]

    presets = "".join(f"[[presets]]\nnear.m = {m}\nconfig.BLOCK_N = {n}\n" for m, n in [(1, 16), (16, 32), (256, 64)])
    with_presets = toy("[false, true]\n", "[false, true]\n" + presets)
    assert [default(with_presets, m=m) for m in (16, 200)] == [32, 64]
    assert default(with_presets, m=200, n=32) == 32  # the nearest is not legal
    assert default(with_presets, m=1) == 32  # the nearest does not suit
    assert default(with_presets, m=200, n=16) == 16  # none suits
    assert [default(toy(), n=512), default(toy(), n=40)] == [128, 32]
    with pytest.raises(TunegenError, match="no config is legal for w4a16 4x8x256"):
        default(toy(), n=8)


@pytest.mark.parametrize(
    "condition",
    [
        "FAST",
        "[0, 1][FAST]",
        "range(FAST) | list",
        "FAST is defined and FAST",
        "'%d' % FAST == '1'",
        "'a'.zfill(2 * FAST) != 'a'",
    ],
)
def test_sifting_waits_for_a_knob_however_it_is_used(toy, condition):
    family = toy("BLOCK_N <= N", condition)
    assert [config["FAST"] for config in family.candidates(PROBLEM, HOPPER, promising=False)] == [True] * 4


def test_sifting_takes_no_mistake_for_a_knob_that_is_not_chosen_yet(toy):
    judge = toy("BLOCK_N <= N", "N // 0")._judge(PROBLEM, HOPPER, promising=False)
    with pytest.raises(InvalidValue, match=r"toy.cu.j2:1: .*by zero"):
        judge({})
