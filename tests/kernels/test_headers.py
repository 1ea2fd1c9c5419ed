"""Templates that include headers, and what the compiler says of their mistakes."""

import codecs
import shutil

import pytest
from support.authors import command, loaded
from support.cuda_files import edit
from support.stored_rows import H100, WHEN, store

import tunegen
from tunegen.kernels import headers
from tunegen.kernels.compiler import CompileError, cached_binary, compile_cubin
from tunegen.ops import families, get_op
from tunegen.winners.winner import Winner

ZERO = "0.0f"  # in the starter's template


@pytest.fixture
def folder(tmp_path):
    with loaded():
        assert command("new", tmp_path / "mine") == 0
        yield tmp_path / "mine"


def include(folder, line):
    """The kernel takes its FLOOR from what `line` includes."""
    edit(folder / "mine.cu.j2", "constexpr long", f"{line}\nconstexpr long")
    edit(folder / "mine.cu.j2", ZERO, "FLOOR")


def rendered(folder):
    tunegen.load_folder(folder)
    family = families()["mine"]
    return family.render(get_op("mine").problem(m=16, n=1000), H100, family.space.default)


def cubin(folder):
    return cached_binary(rendered(folder), H100.arch).cubin


@pytest.mark.parametrize(
    ("names", "code"),
    [
        (
            "cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_fp4.h cuda.h",
            "half a; nv_bfloat16 b; __nv_fp4_e2m1 c; CUtensorMap d;",
        ),
        ("math.h", "static_assert(-INFINITY < -FLT_MAX && NAN != NAN && float(M_PI) > 3);"),
        ("cstdint algorithm stdio.h", "static_assert(std::min<std::int64_t>(INT32_MAX, 2) == std::clamp(9, 0, 2));"),
        (
            "cmath float.h type_traits cuda/std/array",
            "static_assert(std::is_same_v<decltype(std::exp(FLT_MAX)), float> && INFINITY > cuda::std::array{1}[0]);",
        ),
    ],
)
def test_cudas_headers_and_the_standard_ones_are_found(names, code):
    source = "".join(f"#include <{name}>\n" for name in names.split()) + code
    assert compile_cubin(source, "sm_90a").cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "line", ['#include "FOLDER/a/outer.h"', '#include "a/outer.h"', '#define NAME "a/outer.h"\n#include NAME']
)
def test_a_changed_header_gives_a_new_binary_and_stale_winners(folder, line):
    (folder / "a").mkdir()
    (folder / "a/outer.h").write_text('#pragma once\n#include "../inner.h"\n#include "outer.h"\n')
    (folder / "inner.h").write_text("constexpr float FLOOR = 1;\n")
    include(folder, line.replace("FOLDER", str(folder)))
    kernel, before = rendered(folder), cubin(folder)
    measured = (1.0, 1.0, 1.0, None, None, kernel.code_hash, "13.0", "13.0", WHEN)
    store(Winner("mine", {"m": 16, "n": 1000}, H100, "mine", kernel.config, *measured))
    exported = tunegen.export(format="python", op="mine", gpu=H100.name)
    assert tunegen.lookup("mine", m=16, n=1000, gpu=H100.name).match == "exact"

    edit(folder / "inner.h", "1", "2")
    assert cubin(folder) != before
    assert tunegen.lookup("mine", m=16, n=1000, gpu=H100.name).match == "stale"
    assert tunegen.export(format="python", op="mine", gpu=H100.name) != exported.replace("(exact)", "(stale)")


def test_a_header_may_move_and_be_saved_on_windows(folder):
    (folder / "floor.h").write_text("constexpr float FLOOR = 1;\n")
    include(folder, '#include "floor.h"')
    with loaded():
        before = rendered(folder).code_hash
    moved = shutil.move(folder, folder.with_name("new place é"))
    (moved / "floor.h").write_bytes(codecs.BOM_UTF8 + b"constexpr float FLOOR = 1;\r\n")
    assert rendered(moved).code_hash == before
    assert cubin(moved).startswith(b"\x7fELF")


def test_the_authors_header_comes_before_one_in_the_working_folder_or_a_standard_one(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "math.h").write_text("#error the wrong one\n")
    (folder / "math.h").write_text("constexpr float FLOOR = 1;\n")
    include(folder, '#include "math.h"')
    assert cubin(folder).startswith(b"\x7fELF")


def test_a_space_names_folders_and_flags_as_a_build_would(folder, monkeypatch):
    monkeypatch.setenv("LIBRARY", str(folder.parent))
    (folder.parent / "floor.h").write_text("consteval float floor_of() { return LOW; }\n#define FLOOR floor_of()\n")
    include(folder, "#include <floor.h>")
    flags = ["-O3", "-gencode", "arch=compute_90,code=sm_90", "-std=c++20", "-Xptxas -v", "-D", "LOW=1"]
    edit(folder / "mine.toml", "\n", f'\ninclude = ["$LIBRARY"]\nflags = {flags}\n')
    before = rendered(folder), cubin(folder)
    assert before[0].options.flags == ("-std=c++20", "-Xptxas=-v", "-DLOW=1")
    edit(folder / "mine.toml", "LOW=1", "LOW=2")
    assert rendered(folder).code_hash != before[0].code_hash
    assert cubin(folder) != before[1]


@pytest.mark.parametrize(
    ("line", "says"),
    [('include = ["nowhere"]', "no folder .*nowhere"), ('flags = "-G"', "a list"), ('flags = ["-I.."]', "`include`")],
)
def test_a_bad_folder_or_flag_is_refused_at_its_line(folder, line, says):
    edit(folder / "mine.toml", "\n", f"\n{line}\n")
    with pytest.raises(tunegen.TunegenError, match=f"mine.toml:2: .*{says}"):
        tunegen.load_folder(folder)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("cuda_bf16.h", r"tunegen\[headers\]"),
        ("limits", r"tunegen\[headers\]"),
        ("cute/a.hpp", "CUTLASS"),
        ("a.h", "beside"),
    ],
)
def test_a_missing_header_comes_with_advice(name, advice, monkeypatch):
    monkeypatch.setattr(headers, "cuda_folders", lambda: ())
    with pytest.raises(CompileError, match=f"^[^\n]*cannot find [^\n]*{advice}"):
        compile_cubin(f"#include <{name}>\n", "sm_80")


@pytest.mark.parametrize(("mistake", "says"), [("lost();", "lost"), ('asm("griddepcontrol.wait;");', "sm_90")])
def test_the_message_opens_with_the_error_and_its_line_and_has_no_warning(folder, mistake, says):
    line = edit(folder / "mine.cu.j2", "float sums[ITEMS];", f"float sums[ITEMS], unused;\n1 == 2;\n{mistake}")
    with pytest.raises(CompileError, match=rf"^{folder}/mine.cu.j2\({line + 2}\): error: [^\n]*{says}") as caught:
        cached_binary(rendered(folder), "sm_80")
    assert "warning" not in str(caught.value)


def test_a_mistake_in_a_macro_of_code_is_at_the_macros_line(folder):
    (folder / "part.cuh.j2").write_text("{% macro code(name) %}\nint fine;\nint {{ name }} = lost;\n{% endmacro %}\n")
    edit(
        folder / "mine.cu.j2",
        "constexpr long",
        '{% import "part.cuh.j2" as part %}\n{{ part.code("a") }}\nconstexpr long',
    )
    with pytest.raises(CompileError, match=r"part.cuh.j2\(3\): error: .*lost"):
        cubin(folder)
    edit(folder / "part.cuh.j2", "lost", "1")
    edit(folder / "mine.cu.j2", '("a")', '("a") | trim')
    assert cubin(folder).startswith(b"\x7fELF")
