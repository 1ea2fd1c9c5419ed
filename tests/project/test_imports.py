"""What importing and serving may load, and that an installed wheel stands alone."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu import run_python

import tunegen

ROOT = Path(__file__).parents[2]
TUNING = {"optuna", "sqlite_utils", "ray", "plotly", "transformers"}


def loaded_by(code):
    return set(run_python(f"{code}\nimport sys; print(); print(*sys.modules)").splitlines()[-1].split())


@pytest.mark.parametrize("name", tunegen.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(tunegen, name).__doc__


def test_serving_loads_nothing_of_the_tuner_and_does_not_start_cuda():
    loaded = loaded_by("""
import torch, tunegen
tunegen.linear(torch.ones(1, 64, dtype=torch.float16), tunegen.quantize(torch.ones(8, 64)))
tunegen.lookup("w4a16", m=1, n=8, k=64, gpu="sm_90a")
assert not torch.cuda.is_initialized()
""")
    assert "torch" in loaded
    assert not loaded & TUNING


def test_commands_that_only_read_tables_do_not_load_torch():
    loaded = loaded_by("""
from tunegen.cli import main
for command in ["--help", "list", "lookup --shape 1x64x64 --gpu sm_90a", "export"]:
    try:
        main(command.split())
    except SystemExit as exit:
        assert exit.code == 0, command
""")
    assert "typer" in loaded
    assert not loaded & {"torch", *TUNING}


def test_an_installed_wheel_finds_its_templates_spaces_and_tables(tmp_path):
    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)  # the wheel is built from the sdist
    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", ".", *tmp_path.glob("dist/*.whl"))
    folders = python("-c", "from tunegen.files import *; print(TEMPLATES, SEARCH_SPACES, SHIPPED_TABLES, sep='\\n')")
    for folder in map(Path, folders.splitlines()):
        assert folder.parent == tmp_path / "tunegen"
        assert {p.relative_to(folder) for p in folder.rglob("*")} == {
            p.relative_to(ROOT / folder.name)
            for p in (ROOT / folder.name).rglob("*")
            if not p.is_relative_to(ROOT / "tuning_db" / "trials")
        }
    problem = ["--shape", "1x4096x4096", "--gpu", "H100"]
    assert "__global__" in python("-m", "tunegen", "render", *problem)
    assert json.loads(python("-m", "tunegen", "export"))["entries"]


def test_the_command_prints_its_version():
    done = subprocess.run([sys.executable, "-m", "tunegen", "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"tunegen {importlib.metadata.version('tunegen')}\n")
