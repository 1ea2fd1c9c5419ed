"""Users' own ops and families: `tunegen new`, loading, and where mistakes are reported."""

import codecs
import re
import shutil

import pytest
import torch
from support.authors import EXAMPLES, command, loaded
from support.cuda_files import edit

import tunegen
from tunegen.kernels.compiler import compile_cubin
from tunegen.kernels.gpus import Gpu
from tunegen.ops import OPS, families, get_op
from tunegen.ops.folders import loaded_folders

GPU = Gpu.of_architecture("sm_90a")
TEMPLATE, SPACE, OP = "mine.cu.j2", "mine.toml", "op.py"
PRESET = "[[presets]]\nconfig.ITEMS = 2\n"


@pytest.fixture
def folder(tmp_path, capsys):
    with loaded():
        assert command("new", tmp_path / "my kernels" / "mine") == 0
        capsys.readouterr()
        yield tmp_path / "my kernels" / "mine"


def rendered(name="mine", gpu=GPU, **fields):
    family = families()[name]
    return family.render(get_op(family.space.op).problem(**{"m": 8, "n": 1000} | fields), gpu, family.space.default)


def test_a_new_folder_compiles_is_looked_up_and_runs(folder, capsys):
    assert command("render", "--from", folder, "--op", "mine", "--shape", "8x1000", "--gpu", "sm_80") == 0
    assert b"mine_kernel" in compile_cubin(capsys.readouterr().out, "sm_80")[0]
    assert tunegen.lookup("mine", m=8, n=1000, gpu="sm_80").config == {"THREADS": 128, "ITEMS": 4}
    x, bias = torch.randn(3, 5), torch.randn(5)
    assert torch.equal(tunegen.run("mine", {"x": x, "bias": bias}, m=3, n=5), (x + bias).relu())
    assert loaded_folders() == [folder]
    assert sorted(path.name for path in folder.iterdir()) == [TEMPLATE, SPACE, OP]


def test_new_names_a_file_that_is_in_the_way(tmp_path, capsys):
    (tmp_path / "notes").write_text("my work")
    assert command("new", tmp_path / "notes") == 1
    assert "notes is a file" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["mine", "My-Kernel", "w4a16", "other --like nothing"])
def test_new_refuses_a_bad_name_and_overwrites_nothing(folder, monkeypatch, capsys, words):
    monkeypatch.chdir(folder.parent)
    (folder / OP).write_text("my work")
    assert command("new", *words.split()) == 1
    assert words.split()[-1] in capsys.readouterr().err
    assert ([*folder.parent.iterdir()], (folder / OP).read_text()) == ([folder], "my work")


@pytest.mark.parametrize(
    ("file", "old", "new", "says"),
    [
        (TEMPLATE, "{{ ITEMS }}", "{{ ITEM }}", "ITEM"),
        (TEMPLATE, "{{ ITEMS }}", "{{ ITEMS + }}", "unexpected"),
        (TEMPLATE, "THREADS * ITEMS %}", "THREADS // 0 %}", "zero"),
        (TEMPLATE, '"bias", "y"]', '"bais", "y"]', "bais"),
        (TEMPLATE, '"bias", "y"]', '"bias", 5]', "not 5"),
        (TEMPLATE, "threads=THREADS", "threads=1.5", "1.5"),
        (TEMPLATE, "threads=THREADS", "thread=THREADS", "thread"),
        (TEMPLATE, "per_rows()", "per_rows(0)", "per_rows"),
        (TEMPLATE, 'kernel("mine_kernel"', 'kernel("main"', "main"),
        (TEMPLATE, "constexpr long", '{% include "parts/none.cuh.j2" %}', "parts/none"),
        (TEMPLATE, "float sums[ITEMS];", "flaot sums[ITEMS];", "flaot"),
        (TEMPLATE, "fmaxf(", "fmacs(", "fmacs"),
        (SPACE, "[1, 2, 4, 8]", "[1, 2,, 8]", "Invalid"),
        (SPACE, "[knobs.ITEMS]", "[knobs.items]", "capitals"),
        (SPACE, "[knobs.ITEMS]", "[knobs.N]", "hide"),
        (SPACE, 'op = "mine"', 'op = "mien"', "mien"),
        (SPACE, "[knobs.THREADS]", f"{PRESET}near.M = 1\n[knobs.THREADS]", "no field 'M'"),
        (SPACE, "[knobs.THREADS]", f"{PRESET}near.m = 0\n[knobs.THREADS]", "m must be a whole number"),
        (OP, "tunegen.Size()}", "tunegen.Sise()}", "Sise"),
        (OP, "def tensors(self, p):", "def tensors(self, p)", "SyntaxError"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(folder, file, old, new, says):
    line = edit(folder / file, old, new)
    with pytest.raises(tunegen.TunegenError, match=rf"^{re.escape(str(folder / file))}[:(]{line}\b.*{says}"):
        tunegen.load_folder(folder)
        compile_cubin(rendered().source, GPU.arch)


def test_loops_macros_and_includes_do_not_shift_the_compilers_lines(folder):
    (folder / "part.cuh").write_text(
        "// a part\n\n#define TWICE(x) \\\n{% if true %}\n  (2 * x)\n{% endif %}\nint bad = one;\n"
    )
    inserted = """{% macro two(x) %}
  {{ x * 2 }}
{% endmacro %}
{% for i in range(two(2) | int) %}
constexpr int c{{ i }} = {{ two(i) }};
{% endfor %}
{% include "part.cuh" %}
constexpr int worse = TWICE(other);
constexpr long"""
    line = edit(folder / TEMPLATE, "constexpr long", inserted)
    tunegen.load_folder(folder)
    with pytest.raises(tunegen.TunegenError) as caught:
        compile_cubin(rendered().source, GPU.arch)
    places = re.findall(r"([^/]+\(\d+\)): error: identifier \"(\w+)", str(caught.value))
    assert places == [("part.cuh(7)", "one"), (f"{TEMPLATE}({line + 7})", "other")]


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('name = "mine"', 'name = "w4a16"', "another op"),
        ('name = "mine"', "", "`name`"),
        ('"n": tunegen.Size()', '"n": int', "Size"),
        ('"n": tunegen', '"fields": tunegen', "named 'fields'"),
        ('"m": tunegen', '"rows": tunegen', "buckets"),
        ('(p.n,), "float32"', '(p.n,), "fp32"', "fp32"),
        ("(p.n,)", "(p.n)", "bias"),
        ('"bias": tunegen', '"m": tunegen', "named m"),
        ("def reference", "def refrence", "reference"),
    ],
)
def test_an_incomplete_op_is_refused_and_leaves_no_trace(folder, old, new, says):
    before = dict(OPS), dict(families())
    edit(folder / OP, old, new)
    with pytest.raises(tunegen.TunegenError, match=rf"op\.py:6: MineOp .*{says}"):
        tunegen.load_folder(folder)
    assert (before, loaded_folders()) == ((OPS, families()), [])


def test_a_folder_that_lacks_a_part_says_which(folder):
    for removed, says in ((SPACE, SPACE), (TEMPLATE, "no template")):
        (folder / removed).unlink()
        with pytest.raises(tunegen.TunegenError, match=says):
            tunegen.load_folder(folder)
    with pytest.raises(tunegen.TunegenError, match="not a folder"):
        tunegen.load_folder(folder / OP)


def test_loading_again_sees_an_edit(folder):
    tunegen.load_folder(folder)
    before = tunegen.lookup("mine", m=8, n=1000, gpu="sm_80")
    edit(folder / SPACE, "default = 4", "default = 2")
    edit(folder / TEMPLATE, "0.0f", "1.5f")
    tunegen.load_folder(folder)
    assert (before.config["ITEMS"], tunegen.lookup("mine", m=8, n=1000, gpu="sm_80").config["ITEMS"]) == (4, 2)
    assert "1.5f" in rendered().source


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")])
def test_moving_a_folder_or_saving_it_on_windows_makes_no_winner_stale(folder, mark, encoding):
    with loaded(folder):
        before = rendered().code_hash
    moved = shutil.move(folder, folder.with_name('the "new" place \\ é'))
    for path in moved.iterdir():
        path.write_bytes(mark + path.read_text().replace("\n", "\r\n").encode(encoding))
    tunegen.load_folder(moved)
    assert rendered().code_hash == before
    assert compile_cubin(rendered().source, GPU.arch)[1] == ""


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "bfloat16"), ("sm_90a", "float16")])
def test_the_rmsnorm_example_is_short_and_compiles(arch, dtype):
    assert sum(len(path.read_text().splitlines()) for path in (EXAMPLES / "rmsnorm").glob("*.*")) < 80
    with loaded(EXAMPLES / "rmsnorm"):
        kernel = rendered("rmsnorm", Gpu.of_architecture(arch), n=4096, dtype=dtype)
        x, gain = torch.randn(4, 64).to(getattr(torch, dtype)), torch.randn(64).to(getattr(torch, dtype))
        y = tunegen.run("rmsnorm", {"x": x, "gain": gain}, m=4, n=64, dtype=dtype)
    assert "0 bytes stack frame" in compile_cubin(kernel.source, arch, "--ptxas-options=-v")[1]
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, [64], gain, 1e-6))
