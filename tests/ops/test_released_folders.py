"""Folders that release 0.1.0's `tunegen new` wrote, with a winner each that it stored. Their times are invented."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from support.authors import loaded
from support.cuda_files import edit, render

import tunegen
from tunegen.kernels.compiler import compile_kernel
from tunegen.ops import BUILT_IN, OPS, built_in, families, families_of

SAMPLES = Path(__file__).parents[1] / "samples"
FOLDERS = SAMPLES / "folders_v1"
LATER_OPS = sorted(BUILT_IN.keys() - {"w4a16", "nvfp4_gemv", "mm"})


@pytest.mark.parametrize(
    ("name", "op", "fields"),
    [("bias_relu", "bias_relu", {"m": 256, "n": 4096}), ("my_decode", "w4a16", {"m": 1, "n": 4096, "k": 4096})],
)
def test_it_loads_compiles_and_is_served_its_winner(name, op, fields, tmp_path):
    with loaded(FOLDERS / name):
        choice = tunegen.lookup(op, **fields, gpu="H100", db=shutil.copy(SAMPLES / "folders_v1.db", tmp_path))
        assert (choice.template, choice.time_us, choice.match) == (name, 1.0, "exact")
        cubin, launch = compile_kernel(render(name, fields, **choice.config), "sm_90a")
    assert all(each.entry.encode() in cubin for each in launch.passes)


def renamed(name, folder):
    """What `tunegen new NAME` wrote."""
    folder.mkdir()
    for path in (FOLDERS / "bias_relu").iterdir():
        (folder / path.name.replace("bias_relu", name)).write_text(path.read_text().replace("bias_relu", name))
    return folder


@pytest.mark.parametrize("name", LATER_OPS)
def test_it_keeps_a_name_that_a_later_release_gave_to_an_op(name, tmp_path):
    ops, built_in_families = dict(OPS), dict(families())
    folder, x, bias = renamed(name, tmp_path / name), torch.randn(3, 5), torch.randn(5)
    with loaded(folder, folder):
        assert list(families_of(OPS[name])) == [name]
        assert tunegen.lookup(name, m=3, n=5, gpu="H100")[:2] == (name, {"THREADS": 128, "ITEMS": 4})
        assert torch.equal(tunegen.run(name, {"x": x, "bias": bias}, m=3, n=5), (x + bias).relu())
        with pytest.raises(tunegen.TunegenError, match="a loaded folder replaces"):
            built_in(name)
        with pytest.raises(tunegen.TunegenError, match="another op"):
            tunegen.load_folder(renamed(name, tmp_path / "second"))

        edit(folder / "op.py", f'"{name}"', '"mine"')
        edit(folder / f"{name}.toml", f'"{name}"', '"mine"')
        for suffix in (".toml", ".cu.j2"):
            (folder / f"{name}{suffix}").rename(folder / f"mine{suffix}")
        tunegen.load_folder(folder)
        assert ops.items() <= OPS.items() and built_in_families.items() <= families().items()


def test_it_keeps_a_name_that_a_later_release_gave_to_a_family(tmp_path):
    name = next(iter(families_of(BUILT_IN[LATER_OPS[-1]])))
    folder = shutil.copytree(FOLDERS / "my_decode", tmp_path / name)
    for suffix in (".toml", ".cu.j2"):
        (folder / f"my_decode{suffix}").rename(folder / f"{name}{suffix}")
    with loaded(folder):
        assert families_of(OPS["w4a16"])[name].template_path.parent == folder


@pytest.mark.parametrize(
    ("ignored", "variant"),
    [
        ("BIAS = false", {"bias": True}),
        ("REORDERED = false", {"reordered": True}),
        ('SCALE_TYPE = "bfloat16"', {"scale_type": "float16"}),
    ],
)
def test_a_family_keeps_its_winner_but_does_not_serve_a_variant_that_it_ignores(ignored, variant, tmp_path):
    folder = shutil.copytree(FOLDERS / "my_decode", tmp_path / "my_decode")
    fields = {"m": 1, "n": 4096, "k": 4096}
    asked = fields | {"gpu": "H100", "db": shutil.copy(SAMPLES / "folders_v1.db", tmp_path)}
    with loaded(folder):
        assert tunegen.lookup(**asked, **variant).template == "my_decode"
        for path in folder.rglob("*.j2"):
            name, value = ignored.split(" = ")
            path.write_text(re.sub(rf"\b{name}\b(?=[^\n]*[%}}]}})", value, path.read_text()))
        tunegen.load_folder(folder)
        assert tunegen.lookup(**asked).template == "my_decode"
        assert tunegen.lookup(**asked, **variant).template != "my_decode"
        with pytest.raises(tunegen.TunegenError, match=f"takes no notice of {min(variant)}"):
            render("my_decode", fields | variant, **tunegen.lookup(**asked).config)
