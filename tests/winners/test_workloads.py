import json
import subprocess
import sys

import pytest

from tunegen import TunegenError
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.winners.workloads import note_untuned, read_workload

GPU = Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132)
LINE = {"version": 1, "op": "w4a16", "problem": {"m": 1, "n": 64, "k": 128}}


def problem(n=64, **fields):
    return get_op("w4a16").problem(m=1, n=n, k=128, **fields)


@pytest.fixture
def workload(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_WORKLOAD", str(tmp_path / "served.jsonl"))
    return tmp_path / "served.jsonl"


def test_a_problem_is_noted_once_whatever_its_variants(workload):
    for each in (problem(), problem(bias=True), problem(128), problem()):
        note_untuned(each, GPU)
    assert len(workload.read_text().splitlines()) == 2
    assert read_workload(workload) == [problem(), problem(128)]


def test_processes_side_by_side_neither_repeat_nor_lose_a_line(workload):
    program = """
import sys
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.winners.workloads import note_untuned
print(flush=True), sys.stdin.read()
for n in range(1, 101):
    note_untuned(get_op("w4a16").problem(m=1, n=n, k=128), Gpu.of_architecture("sm_90"))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 4
    assert sorted(json.loads(line)["problem"]["n"] for line in workload.read_text().splitlines()) == [*range(1, 101)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_read_and_added_to(workload, encoding):
    workload.write_bytes(f"\r\n{json.dumps(LINE)}".encode(encoding))
    note_untuned(problem(128), GPU)
    assert read_workload(workload) == [problem(), problem(128)]


@pytest.mark.parametrize("place", ["notes.txt", "no/folder", ".", "/dev/null"])
def test_a_bad_place_stops_no_server_and_harms_no_file(tmp_path, monkeypatch, place):
    (tmp_path / "notes.txt").write_text("my notes\n")
    monkeypatch.setenv("TUNEGEN_WORKLOAD", str(tmp_path / place))
    with pytest.warns(UserWarning, match="TUNEGEN_WORKLOAD"):
        note_untuned(problem(), GPU)
    assert (tmp_path / "notes.txt").read_text() == "my notes\n"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (json.dumps(LINE)[:-9], "line 2 is not"),
        (json.dumps(LINE | {"op": "w5a16"}), "line 2.*w5a16"),
        (json.dumps(LINE | {"problem": {"m": 0, "n": 1, "k": 1}}), "line 2: m"),
        (json.dumps(LINE | {"version": 2}), "version 2"),
    ],
)
def test_a_bad_line_is_named(workload, line, named):
    workload.write_text(f"{json.dumps(LINE)}\n{line}\n")
    with pytest.raises(TunegenError, match=named):
        read_workload(workload)


def test_tune_plans_what_was_noted(workload, cli):
    noted = [problem(), problem(128, format="nvfp4")]
    for each in noted:
        note_untuned(each, GPU)
    assert cli("tune", "--workload", workload, "--dry-run", "--json").data["problems"] == [p.fields for p in noted]
    assert "takes no" in cli("tune", "--workload", workload, "--dtype", "fp16").err
    workload.write_text("\n")
    assert "names no problem" in cli("tune", "--workload", workload).err
