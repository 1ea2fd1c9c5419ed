import json
import sqlite3
from collections import Counter
from unittest import mock

import pytest
import torch

import tunegen
from tunegen.bench import peers, running
from tunegen.bench.comparison import Times
from tunegen.bench.peers.humming import weighted_sum_source
from tunegen.bench.routing import ids_of
from tunegen.bench.suites import problems_of
from tunegen.cli import main
from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.runtime.choosing import chosen
from tunegen.tuning.measuring import Failure, Status

SHAPE = ["--shape", "3x48x640"]


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *arguments])
    return exit.value.code, *capsys.readouterr()


def broken(problem):
    print("a library's own chatter")
    raise RuntimeError("no kernel image")


@pytest.fixture
def workload(monkeypatch):
    """A GPU on which a list of calls is its own two times."""
    workload = mock.Mock(**{"calls.side_effect": [(2, 8), (8, 8), (16, 16), (8, 8)]})
    others = {
        "a": lambda p: (4, 25),
        "b": lambda p: (9, 9),
        "broken": broken,
        "absent": lambda p: __import__("no_such"),
    }
    for name, fake in {
        "current_gpu": lambda: Gpu("Fake", "sm_90a", 132),
        "load": mock.Mock(),
        "Workload": lambda problem, device: workload,
        "entrant_of": Times._make,
        "time_in_turns": dict,
        "floor_calls": lambda nbytes: (1, 4),
        "peers_of": lambda *_: others,
    }.items():
        monkeypatch.setattr(running, name, fake)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return workload


def test_the_best_peer_is_taken_in_each_regime_and_the_means_are_geometric(workload, capsys):
    status, out, _ = bench(capsys, *SHAPE, "--shape", "1x48x640", "--json")
    report = json.loads(out)
    assert status == 0
    assert [result["over_best_peer"] for result in report["results"]] == [6 / 4, 6 / 16]
    assert report["summary"] == pytest.approx(
        {"over_best_peer": 0.75, "least_over_best_peer": 0.375, "share_of_floor": 0.25, "over_default": 1}
    )
    moved = 3 * 640 * 2 + 48 * 640 // 2 + 48 * 5 * 2 + 48 * 4 + 3 * 48 * 2
    assert report["results"][0]["times"]["tuned"] == pytest.approx(
        {"chained_us": 2, "spaced_us": 8, "time_us": 4, "gb_per_s": moved / 4000, "share_of_floor": 0.5}
    )


def test_a_missing_or_failing_peer_is_named_once_and_the_rest_are_stored(workload, capsys, tmp_path):
    status, out, err = bench(capsys, *SHAPE, "--shape", "1x48x640")
    assert status == 0
    assert "1.50x the best peer" in out
    assert "chatter" not in out
    assert err.count("absent is left out: no_such is not installed") == err.count("no kernel image") == 1
    assert "has not been tuned" in err
    query = "SELECT name FROM benchmarks WHERE json_extract(problem, '$.m') = 3"
    stored = {name for (name,) in sqlite3.connect(tmp_path / "user.db").execute(query)}
    assert stored == {"tuned", "default", "floor", "a", "b"}


def test_a_variant_is_named_and_its_times_do_not_pass_for_the_plain_problems(workload, capsys, tmp_path):
    status, out, _ = bench(capsys, "--shape", "m=1,n=48,k=640,reordered=true")
    assert status == 0
    assert "reordered: " in out
    assert sqlite3.connect(tmp_path / "user.db").execute("SELECT count(*) FROM benchmarks").fetchone() == (0,)


@pytest.mark.parametrize(("names", "ratio"), [("A", 2.5), ("none", None)])
def test_only_the_named_peers_run(workload, capsys, names, ratio):
    _, out, err = bench(capsys, *SHAPE, "--peers", names, "--json")
    assert json.loads(out)["summary"]["over_best_peer"] == pytest.approx(ratio)
    assert "left out" not in err


def test_a_wrong_kernel_is_not_timed(workload, capsys):
    workload.check.side_effect = Failure(Status.WRONG, "it got 1 of 9 elements wrong")
    status, out, err = bench(capsys, *SHAPE)
    assert (status, out) == (1, "")
    assert "1 of 9 elements" in err


def test_mm_ends_with_each_formats_speedup_over_bfloat16(workload, capsys, monkeypatch):
    workload.calls.side_effect = lambda launcher: (2, 8)
    monkeypatch.setattr(running, "peers_of", lambda *_: {"_int_mm": lambda p: (8, 8), "cublas": lambda p: (p.m, p.m)})
    _, out, _ = bench(capsys, "--op", "mm", "--format", "int8", "--b-column-major")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "tuned int8, a row, b column 256.00 512.00 1024.00" in lines
    assert "_int_mm int8, a row, b column 128.00 256.00 512.00" in lines


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--suite", "decoding"], "'decoding'; the suites are decode"),
        (["--suite", "gemv", "--op", "w4a16"], "nvfp4_gemv, not w4a16"),
        (["--suite", "gemv", "--dtype", "fp16"], "no field 'dtype'"),
        (["--op", "w3a8"], "no op 'w3a8'"),
        (["--b-column-major"], "for --op mm"),
        (["--peers", "exllama"], "no peer 'exllama'"),
        (["--skewed"], "--skewed is for"),
        (["--batch", "1"], "need --model"),
        (["--model", "a", "--suite", "decode"], "takes no"),
        (["--model", "a", "--activations", "fp8"], '{"tunegen": {"activations": "fp8"}}'),
        (["--activations", "fp4"], "one of fp8, int8"),
        (["--suite", "w8a16", "--activations", "fp8"], "no field 'activations'"),
        (["--suite", "w8a16", "--format", "int4"], "one of int8, fp8"),
        (["--model", "a", "--batch", "0"], "--batch"),
        (["--model", "a", "--engine", "[1]"], "JSON object"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(capsys, tmp_path, arguments, named):
    status, out, err = bench(capsys, *arguments)
    assert (status, out) == (1, "")
    assert named in err
    assert not list(tmp_path.iterdir())


def test_a_suite_keeps_its_group_sizes_only_in_int4():
    assert [(p.m, p.group_size) for p in problems_of("decode")][:4] == [(1, 128), (16, 128), (1, 32), (16, 32)]
    assert {p.group_size for p in problems_of("batch", format="NVFP4", group_size=None)} == {16}
    assert {p.group_size for p in problems_of("prefill", group_size="64")} == {64}


@pytest.mark.parametrize(
    ("arguments", "op", "kinds", "batches"),
    [
        ("--suite w4a8", "w4a8", ["fp8", "int8"], [256, 2048]),
        ("--activations INT8", "w4a8", ["int8"], [256, 2048]),
        ("--op w8a16", "w8a16", ["fp8", "int8"], [1, 16, 256, 2048]),
        ("--format fp8", "w8a16", ["fp8"], [1, 16, 256, 2048]),
        ("--suite w8a16 --format int8 --zero-point", "w8a16", ["int8"], [1, 16, 256, 2048]),
    ],
)
def test_the_8_bit_suites_have_each_type_on_three_layers(workload, cli, arguments, op, kinds, batches):
    workload.calls.side_effect = lambda launcher: (2, 8)
    report = cli("bench", *arguments.split(), "--json").data
    assert [result["op"] for result in report["results"]] == [op] * 3 * len(kinds) * len(batches)
    assert [(row["type"], row["m"]) for row in report["speedups"]] == [(kind, m) for kind in kinds for m in batches]


def test_the_suites_fp8_is_what_a_checkpoint_in_blocks_poses():
    tensors = {"weight": torch.ones(256, 256).to(torch.float8_e4m3fn), "weight_scale_inv": torch.rand(2, 2)}
    w = tunegen.load_weight(tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert [problems_of("w8a16")[0].replace(n=256, k=256)] == tunegen.Linear(w).problems("bfloat16")


def test_rounding_x_is_timed_beside_our_16_bit_kernel_which_is_no_peer(workload, cli, tmp_path):
    workload.calls.side_effect = [(4, 4), (5, 5), (2, 2), (4, 4), (5, 5), (32, 32)] * 2
    shapes = ["--shape", "256x4096x4096", "--shape", "256x512x512", "--activations", "int8", "--peers", "b"]
    report = cli("bench", *shapes, "--json").data
    assert [result["over_best_peer"] for result in report["results"]] == [9 / 4, 9 / 4]
    assert report["speedups"][0]["over"] == pytest.approx({"16_bit": 2, "floor": 0.5, "b": 9 / 4})
    plain = get_op("w4a16").problem(m=256, n=4096, k=4096)
    assert running.load.call_args_list[2].args[0].source == chosen(plain, running.current_gpu()).kernel.source
    shown = cli("bench", *shapes, "--db", tmp_path / "other.db")
    assert "int8, M = 256 2.00 0.50 2.25" in " ".join(shown.out.split())


def test_tinygemm_is_not_passed_off_as_another_format():
    problem = get_op("w4a16").problem(m=1, n=64, k=256, format="mxfp4")
    with pytest.raises(peers.Unsupported, match="int4"):
        peers.peers_of(problem)["tinygemm"](problem)


@pytest.mark.parametrize("problem", [p for p in problems_of("experts") if p.m == 256], ids=str)
def test_a_skewed_routing_sends_half_of_all_pairs_to_a_tenth_of_the_experts(problem):
    ids = ids_of(problem, "skewed")
    counts = Counter(expert for token in ids for expert in token).most_common(-(-problem.experts // 10))
    assert sum(count for _, count in counts) == 256 * problem.top_k // 2
    assert {len(set(token)) for token in ids} == {problem.top_k}


def test_experts_are_judged_by_the_bytes_of_those_chosen_and_a_skewed_time_is_not_stored(workload, capsys, tmp_path):
    workload.inputs = {"ids": torch.zeros(4, 2, dtype=torch.int32)}
    shape = "m=4,experts=64,top_k=2,hidden=128,intermediate=128"
    _, out, _ = bench(capsys, "--op", "MoE", "--shape", shape, "--skewed", "--json")
    report, expert_bytes = json.loads(out), 3 * 128 * (64 + 2)
    chosen = len(workload.inputs["ids"].unique())
    assert chosen > 1 and report["by_tokens"].keys() == {"decode"}
    assert report["results"][0]["times"]["floor"]["gb_per_s"] == pytest.approx(chosen * expert_bytes / 2000)
    others = 2 * 4 * 128 * 2 + 2 * 4 * 2 * 4 + 64 * 3 * 128 * 4  # x and y, the routing, and the rows' scales
    assert report["results"][0]["times"]["tuned"]["gb_per_s"] == pytest.approx((chosen * expert_bytes + others) / 4000)
    assert sqlite3.connect(tmp_path / "user.db").execute("SELECT count(*) FROM benchmarks").fetchone() == (0,)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_sum_that_completes_hummings_experts_compiles(dtype):
    assert b"weighted_sum" in cached_cubin(weighted_sum_source(problems_of("experts", dtype=dtype)[0]), "sm_90a")
