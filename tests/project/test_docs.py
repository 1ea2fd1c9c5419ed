"""The examples in the docs run, and their links lead somewhere.

A page's `python` blocks, and the `tunegen` commands in its `sh` blocks, run in order as one script. What is marked
`# needs a GPU` runs where there is one, with a small budget. Elsewhere `tune` makes a dry run, and the rest is parsed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer
from support.checkpoints import packed_model, write_folder

from tunegen.cli import application

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_GPU = "# needs a GPU"
TAKES_MINUTES = re.compile("--model|--record|--ray")
CHECKPOINT = "Llama-3.1-8B-AWQ"  # a tiny one takes its name
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:[A-Z_]+=\S+ )*tunegen ((?:.*\\\n)*.*)", re.MULTILINE)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    """The line number, language and text of each Python block and each command."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        line, code = text.count("\n", 0, block.start(2)) + 1, textwrap.dedent(block[2])
        if block[1] == "python":
            yield line, "python", code
        elif block[1] == "sh":
            yield from ((line + code.count("\n", 0, found.start()), "sh", found[0]) for found in COMMAND.finditer(code))


def parse_command(command):
    words = shlex.split(COMMAND.match(command)[1].replace("\\\n", ""), comments=True)
    name, *arguments = words[: next((i for i, word in enumerate(words) if word[0] in "|>&"), None)]
    typer.main.get_command(application()).commands[name].make_context(name, arguments)


def affordable(command, on_gpu):
    """The command that stands in for one that needs a GPU, if any does."""
    command = command.rstrip().removesuffix(NEEDS_GPU)
    if not command.startswith("tunegen tune "):
        return command if on_gpu else None
    command = re.sub(r"--budget \S+", "", command) if on_gpu else command
    return command + ("--budget 2" if on_gpu and not TAKES_MINUTES.search(command) else "--dry-run")


def script_of(page, on_gpu):
    """Python whose line numbers are the page's."""
    script = ""
    for line, language, code in examples(page):
        script += "\n" * (line - 1 - script.count("\n"))
        if language == "python" and code.startswith(NEEDS_GPU) and not on_gpu:
            compile(code, page.name, "exec")
        elif language == "python":
            script += code
        elif command := affordable(code, on_gpu) if NEEDS_GPU in code else code:
            script += f"__import__('subprocess').run(['bash', '-o', 'pipefail', '-c', {command!r}], check=True)\n"
        else:
            parse_command(code)
    return script


def run_page(page, folder, on_gpu=False):
    script = script_of(page, on_gpu)
    assert script.strip(), "nothing on this page runs"
    shutil.copytree(ROOT / "examples", folder / "examples")
    if CHECKPOINT in script:
        write_folder(folder / CHECKPOINT, *packed_model("awq_gemm")[:2])
    (folder / "bin").mkdir()
    (folder / "bin/tunegen").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tunegen "$@"\n')
    (folder / "bin/tunegen").chmod(0o755)
    (folder / "page.py").write_text(script, encoding="utf-8")
    paths = {"PATH": folder / "bin", "PYTHONPATH": ROOT}
    env = os.environ | {name: f"{first}{os.pathsep}{os.environ.get(name, '')}" for name, first in paths.items()}
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    if not script_of(page, on_gpu=False).strip():
        pytest.skip("all of its examples need a GPU, so they were only parsed")
    run_page(page, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(NEEDS_GPU in code for *_, code in examples(page))], ids=lambda p: p.name
)
def test_the_examples_that_need_a_gpu_run(page, tmp_path):
    run_page(page, tmp_path, on_gpu=True)


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ("```python\nx = 1\n```\n```python\nx / 0\n```", "line 6"),
        ("```sh\ntunegen lookup \\\n  --shape 0x1x1 | cat\n```", "0x1x1"),
        ("```sh\ntunegen bench --shap 1x1x1  # needs a GPU\n```", "--shap"),
    ],
)
def test_a_broken_example_is_caught(block, named, tmp_path):
    (page := tmp_path / "page.md").write_text(f"# A page\n{block}\n")
    with pytest.raises(Exception, match=named):
        run_page(page, tmp_path)


def test_a_page_with_nothing_to_run_does_not_pass(tmp_path):
    (page := tmp_path / "page.md").write_text("# A page\n```text\ntunegen list\n```\n")
    with pytest.raises(AssertionError, match="nothing on this page runs"):
        run_page(page, tmp_path)


@every_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_quickstart_runs(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "```python\nimport runpy; runpy.run_path('examples/quickstart.py')\n```\n"
    )
    run_page(page, tmp_path)
