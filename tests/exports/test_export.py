import builtins
import json
import runpy
import sqlite3
import subprocess
import symtable
import sys
from contextlib import closing

import pytest
from support.authors import (
    EXAMPLES,
    ODD_GPU,
    OTHER_GPU,
    STAGED,
    STAGED_THREADS,
    command,
    loaded,
    serve_staged_winners,
    without_tunegen,
)

import tunegen
from tunegen.kernels import driver
from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families, get_op
from tunegen.winners.tables import read_table


@pytest.fixture
def winners(tmp_path):
    with loaded(STAGED):
        yield serve_staged_winners(tmp_path / "table.json")


def exported_module(tmp_path, **options):
    tunegen.export(tmp_path / "kernels.py", **options)
    return runpy.run_path(str(tmp_path / "kernels.py"))


def device(gpu):
    return int(gpu.arch[3:5]), gpu.name, gpu.sms


def test_a_table_reads_back_as_the_rows_that_were_exported(winners, tmp_path):
    text = tunegen.export(tmp_path / "out.json", op="staged")
    assert (tmp_path / "out.json").read_text(encoding="utf-8") == text
    assert read_table(tmp_path / "out.json") == winners


@pytest.mark.parametrize(
    ("words", "kept"),
    [("--gpu a10", [2]), ("--gpu sm_90", [0, 1]), ("--shape 3x32", [0, 2]), ("--shape 9x32 --gpu a10", [])],
)
def test_filters_narrow_a_table(winners, capsys, words, kept):
    everything = json.loads(tunegen.export(op="staged"))["entries"]
    assert command("export", "--op", "staged", *words.split()) == 0
    assert json.loads(capsys.readouterr().out)["entries"] == [everything[i] for i in kept]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--gpu L4", "no winner matches, so the table is empty; `tunegen list` shows them all\n"),
        ("--shape 3x32 --shape 3x64", "the table has no winner for staged 4x64; tune first\n"),
        ("--shape 3x32", ""),
    ],
)
def test_a_table_that_lacks_what_was_asked_for_says_so(winners, capsys, words, said):
    assert command("export", "--op", "staged", *words.split()) == 0
    assert capsys.readouterr().err == said


@pytest.mark.parametrize(("name", "format"), [("k.cpp", None), ("k.cu", None), ("K.HPP", None), ("k.txt", "CPP")])
def test_a_file_that_is_meant_for_cpp_gets_no_json(winners, tmp_path, name, format):
    text = tunegen.export(tmp_path / name, format=format, op="staged", problems=None, variants=None)
    assert text == tunegen.export(format="cpp", op="staged")


@pytest.mark.parametrize("name", ["out.json", "out.py", "out.hpp"])
def test_another_process_exports_the_same_bytes_and_loads_no_torch(winners, tmp_path, monkeypatch, name):
    text = tunegen.export(tmp_path / name, op="staged")
    monkeypatch.setenv("TUNEGEN_TABLE", str(tmp_path / "table.json"))
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path / "empty cache"))
    code = "import sys; sys.modules['torch'] = None; from tunegen.cli import main; main()"
    words = ["export", "--from", STAGED, "--op", "staged", "-o", tmp_path / f"again.{name}"]
    subprocess.run([sys.executable, "-c", code, *words], check=True, cwd=EXAMPLES.parent)
    assert (tmp_path / f"again.{name}").read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--format rust", "rust"),
        ("--format cpp --json", "--json"),
        ("--op nothing", "nothing"),
        ("--gpu Voodoo", "Voodoo"),
        ("--variant shifted", "variant"),
        ("--format cpp --op staged --variant tilted", "shifted"),
        ("--format cpp --op staged --variant shifted=perhaps", "perhaps"),
        ("--format cpp --op staged --gpu sm_80", "no winners"),
        ("--group-size 32", "--shape"),
    ],
)
def test_a_mistake_is_named_and_the_old_file_is_kept(winners, tmp_path, capsys, words, named):
    (old := tmp_path / "old.json").write_text("old")
    assert command("export", "-o", old, *words.split()) == 1
    assert named in capsys.readouterr().err
    assert old.read_text() == "old"


def test_an_export_replaces_neither_a_database_nor_a_folder(tmp_path):
    with closing(sqlite3.connect(tmp_path / "precious.db")) as db:
        db.execute("create table t (x)")
    for path in (tmp_path / "precious.db", tmp_path, tmp_path / "no folder" / "table.json"):
        with pytest.raises(tunegen.TunegenError, match=path.name):
            tunegen.export(path)
    assert (tmp_path / "precious.db").read_bytes().startswith(b"SQLite")


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_stdout_can_be_named_as_the_file(winners, tmp_path, monkeypatch, capfd, name):
    monkeypatch.chdir(tmp_path)
    print("a log")
    assert command("export", "--op", "staged", "-o", name) == 0
    assert capfd.readouterr().out == "a log\n" + tunegen.export(op="staged")
    assert not (tmp_path / "-").exists()


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "shared.json").touch()
    path.chmod(0o660)
    tunegen.export(path)
    assert path.stat().st_mode & 0o777 == 0o660


def test_code_says_when_it_leaves_out_an_op_that_is_not_loaded(tmp_path):
    with loaded():
        serve_staged_winners(tmp_path / "table.json")
        with pytest.warns(UserWarning, match="staged.*--from"), pytest.raises(tunegen.TunegenError, match="no winners"):
            tunegen.export(format="python", op="staged")


@pytest.mark.parametrize(("gpu", "m"), [(ODD_GPU, 4), (ODD_GPU, 5), (ODD_GPU, 70000), (OTHER_GPU, 1)])
def test_the_module_finds_the_winners_code_launch_and_shapes(winners, tmp_path, gpu, m):
    module = exported_module(tmp_path, op="staged", variants=[{"shifted": True}])
    for variant in ({}, {"shifted": True}):
        problem = get_op("staged").problem(m=m, n=32, **variant)
        kernel = families()["staged"].render(problem, gpu, {"THREADS": STAGED_THREADS[gpu, problem.bucketed().m]})
        entry = module["ENTRIES"][module["find"]("staged", device(gpu), {"m": m, "n": 32, **variant})]
        assert repr(entry.launch) == repr(kernel.launch)
        assert module["_cubin"](entry) == cached_cubin(kernel.source, gpu.arch)
        tensors = entry.inputs | entry.outputs
        specs = [(tuple(module["extent_at"](n, m) for n in shape), dtype) for shape, dtype in tensors.values()]
        assert list(zip(tensors, specs, strict=True)) == list(problem.tensors.items())


@pytest.mark.parametrize("fields", [{"m": 5, "n": 32}, {"m": 1}, {"m": 1, "n": 32, "double": True}, {"m": 1, "k": 32}])
def test_the_module_refuses_what_it_does_not_cover(winners, tmp_path, fields):
    find = exported_module(tmp_path, op="staged")["find"]
    with pytest.raises(ValueError, match="no staged kernel"):
        find("staged", device(OTHER_GPU), fields)
    with pytest.raises(ValueError, match=r"(?s)no kernels for A40.*NVIDIA A10"):
        find("staged", (86, "A40", 72), fields)


def test_a_named_problem_is_exported_for_the_tuned_gpus_and_the_current_one(winners, tmp_path, monkeypatch):
    current = Gpu("NVIDIA L4", "sm_89", 58)
    monkeypatch.setattr(driver, "device_gpu", lambda index: current)
    entries = exported_module(tmp_path, op="staged", problems=[{"m": 64, "n": 32}])["ENTRIES"]
    matches = {entry.gpu: entry.description.split()[-1] for entry in entries}
    assert matches == {device(ODD_GPU): "(stale)", device(OTHER_GPU): "(nearest)", device(current): "(default)"}


@pytest.mark.parametrize(
    ("typed", "real"), [("A100", (80, "NVIDIA A100-SXM4-80GB", 108)), ("rtx 4070", (89, "NVIDIA GeForce RTX 4070", 46))]
)
def test_code_for_a_gpu_without_winners_runs_under_the_drivers_name_for_it(winners, tmp_path, typed, real):
    find = exported_module(tmp_path, op="staged", problems=[{"m": 1, "n": 32}], gpu=typed)["find"]
    assert find("staged", real, {"m": 1, "n": 32}) == 0


def test_code_for_a_gpu_with_winners_holds_its_own(winners, tmp_path):
    (entry,) = exported_module(tmp_path, op="staged", problems=[{"m": 1, "n": 32}], gpu="a10")["ENTRIES"]
    assert entry.gpu == device(OTHER_GPU)


def test_a_default_that_follows_another_field_may_be_left_out(tmp_path):
    problem = {"m": 1, "n": 64, "k": 128, "format": "nvfp4", "dtype": "float16"}
    find = exported_module(tmp_path, problems=[problem], gpu="sm_86")["find"]
    assert find("w4a16", device(OTHER_GPU), problem) == 0
    for name in ("format", "dtype"):
        with pytest.raises(ValueError, match="no w4a16 kernel"):
            find("w4a16", device(OTHER_GPU), problem | {name: None})


def test_the_leaderboard_submission_stands_alone(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "leaderboard.py"))
    (tmp_path / "submission.py").write_text(text := example["submission"]("sm_90a"))
    code = "import json, submission as s; print(json.dumps([dir(s), [[e.rows[0], e.values['k']] for e in s.ENTRIES]]))"
    names, shapes = json.loads(without_tunegen(tmp_path, code))
    assert shapes == [[m, k] for m, k, _ in example["BENCHMARKS"] + example["TESTS"]]

    def used(scope):
        own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
        return own.union(*map(used, scope.get_children()))

    assert used(symtable.symtable(text, "submission.py", "exec")) <= {*names, *dir(builtins)}
