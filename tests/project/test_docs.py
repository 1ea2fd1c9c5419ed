"""The examples in the docs run, their links lead somewhere, and their tables and drawings agree with the code.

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
import torch
import typer
from support.checkpoints import packed_model, write_folder

from tunegen import quantize
from tunegen.cli import application
from tunegen.ops import BUILT_IN
from tunegen.weights.packing import pack_codes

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


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Its headings, as GitHub spells them in an address."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def section(name, heading):
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    return text.split(f"# {heading}\n")[1].split("\n#")[0]


def table_in(text):
    """The cells of each row below the heading."""
    return [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")][2:]


@every_page
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!\w+:)([^)]+)", prose(page)) if not leads_somewhere(link)] == []


def test_the_table_of_variables_has_those_that_the_package_reads():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tunegen/**/*.py"))
    listed = "".join(names for names, *_ in table_in(section("setup.md", "Environment variables")))
    assert set(re.findall(r"`(TUNEGEN_\w+)`", listed)) == set(re.findall(r'"(TUNEGEN_\w+)"', sources))


def test_the_table_of_buckets_has_every_ops_own():
    rows = table_in(section("glossary.md", "Buckets"))
    listed = {op: tuple(map(int, re.findall(r"\d+", tops))) for ops, tops in rows for op in re.findall(r"`(\w+)`", ops)}
    assert listed == {name: op.buckets for name, op in BUILT_IN.items()}


@pytest.mark.parametrize("bits", [4, 8])
def test_the_drawing_of_a_tile_is_how_codes_are_packed(bits):
    drawing = section("weights.md", "A 4-bit tile")
    rows = [list(map(int, re.findall(r"\d+", line))) for line in re.findall(r"^ +rows \d.*", drawing, re.MULTILINE)]
    columns = list(map(int, re.findall(r"\d+", re.search(r"^ +column +\|.*", drawing, re.MULTILINE)[0])))
    codes = torch.randint(2**bits, (16, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    drawn = torch.zeros(bits // 4, 32, 16, dtype=torch.uint8)
    for low, high, *chunks in rows:
        for chunk, pair in zip(chunks, codes[[low, high]].split(16, 1), strict=True):
            drawn[:, chunk] = (pair[0] | pair[1] << 4)[columns] if bits == 4 else pair.T.reshape(2, 16)
    plain = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    layout = quantize(torch.ones(16, 64), format=f"int{bits}").layout
    assert pack_codes(plain.__getitem__, layout, codes.device).flatten().equal(drawn.flatten())


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_quickstart_runs(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "```python\nimport runpy; runpy.run_path('examples/quickstart.py')\n```\n"
    )
    run_page(page, tmp_path)
