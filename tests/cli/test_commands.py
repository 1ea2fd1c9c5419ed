import os
from dataclasses import replace

import pytest
from support.stored_rows import A100, H100, H200, problem, python, store, table, winner

SHAPE = ["--shape", "16x4096x4096", "--gpu", "H100"]


def test_list_shows_which_rows_a_change_of_code_made_stale(toy, cli):
    store(*(winner(problem(m), stages=stages) for m, stages in [(1, 2), (4, 3), (8, 4)]))
    toy("// A comment.", '{{ require(STAGES < 4, "no") }}{{ "int more;" if STAGES == 3 else "" }}')
    assert [entry["status"] for entry in cli("list", "--json").data["entries"]] == ["fresh", "stale", "unusable"]
    assert "w4a16 4x4096x4096" in next(line for line in cli("list").out.splitlines() if "stale" in line)


@pytest.mark.parametrize(
    ("options", "count"), [([], 4), (["--gpu", "H200"], 1), (["--gpu", "sm_90"], 3), (["--op", "mine"], 1)]
)
def test_list_filters(options, count, toy, cli):
    store(winner(), winner(gpu=H200), winner(gpu=A100), winner(op="mine"))
    assert len(cli("list", "--json", *options).data["entries"]) == count


def test_an_empty_list_names_its_filter(toy, cli):
    store(winner())
    assert cli("list", "--op", "w4a16", "--gpu", "L4").err.startswith("No winners for w4a16 on L4.")


@pytest.mark.parametrize("command", [["list"], ["export"], ["report"], ["lookup", *SHAPE], ["render", *SHAPE]])
def test_a_mistyped_database_is_pointed_out_and_not_made(command, cli, tmp_path):
    result = cli(*command, "--json", "--db", path := tmp_path / "typo.db")
    assert (result.status, result.err) == (0, f"warning: there is no database {path}, so nothing here comes from it\n")
    assert result.data and not path.exists()


def test_a_table_given_as_the_database_is_not_called_damaged(toy, cli, tmp_path):
    result = cli("list", "--db", table(tmp_path / "table.json", winner()))
    assert result.status == 1 and "table.json is not a database; serve a table with TUNEGEN_TABLE" in result.err


def test_merge_reads_a_table_from_a_pipe(toy, cli, tmp_path):
    text = table(tmp_path / "table.json", winner()).read_text()
    result = python("from tunegen.cli import main; main()", "merge", "/dev/stdin", input=text)
    assert result.stdout == "New or replaced: 1 winners, 0 trials, 0 benchmarks\n"
    assert cli("export").out == text


def test_a_name_cannot_steer_the_terminal(toy, cli):
    store(winner(gpu=replace(H100, name="[red]\x1b[2J\n")))
    assert r"[red]\x1b[2J\n" in cli("list").out


def test_lookup_prints_an_object_for_one_problem_and_a_list_for_more(toy, cli):
    store(winner())
    one = cli("lookup", *SHAPE, "--json").data
    assert (one["template"], one["config"], one["time_us"], one["match"]) == ("toy", winner().config, 6.0, "exact")
    both = cli("lookup", *SHAPE, "--group-size", "128,32", "--json").data
    assert [answer["match"] for answer in both] == ["exact", "nearest"]


def test_lookup_names_the_variants_that_were_asked_for(toy, cli):
    store(winner())
    asked = ["lookup", "--shape", "m=16,n=4096,k=4096,bias=true,scale_type=float32,reordered=false", "--gpu", "H100"]
    assert cli(*asked, "--json").data["variants"] == {"bias": True, "scale_type": "float32"}
    assert {"bias", "scale_type=float32"} <= set(cli(*asked).out.split())
    assert cli("lookup", *SHAPE, "--json").data["variants"] == {}


def test_render_prints_the_winner_but_for_the_knobs_given(toy, cli):
    store(winner(stages=3))
    assert "TILE = 64, STAGES = 3" in cli("render", *SHAPE).out
    changed = cli("render", *SHAPE, "--knob", "tile=16,UNPACK=Table", "--json").data
    assert changed["config"] == {"TILE": 16, "STAGES": 3, "UNPACK": "table"}
    assert "TILE = 16, STAGES = 3" in changed["source"]


def test_merge_counts_what_it_added(toy, cli, tmp_path):
    source = table(tmp_path / "table.json", winner())
    assert cli("merge", source, "--json").data == {"winners": 1, "trials": 0, "benchmarks": 0}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["lookup", "--gpu", "H100"], "--shape"),
        (["lookup", "--shape", "16x4096"], "16x4096"),
        (["lookup", *SHAPE, "--op", "conv"], "conv"),
        (["lookup", *SHAPE, "--group-size", "48"], "48"),
        (["lookup", *SHAPE, "--colour"], "--colour"),
        (["lookup", *SHAPE, "--from", "nowhere"], "nowhere"),
        (["list", "--op", "conv"], "conv"),
        (["list", "--db", "."], "not a file"),
        (["render", *SHAPE, "--knob", "TILE=7"], "64, 16, 32"),
        (["render", *SHAPE, "--knob", "WIDTH=7"], "WIDTH"),
        (["render", *SHAPE, "--knob", "TILE"], "NAME=VALUE"),
        (["render", *SHAPE, "--template", "other"], "other"),
        (["render", "--shape", "64x64x128", "--gpu", "H100", "--knob", "TILE=16"], "must hold all rows"),
        (["render", *SHAPE, "--shape", "1x64x128"], "one problem"),
        (["merge", "missing.db"], "missing.db"),
        (["report", "-o", "missing/report.html"], "missing/report.html"),
        (["report", "-o", "user.db"], "is the database"),
        (["tune", "--shape", "1x64x64", "--record", "user.db"], "is the database"),
        (["sing"], "sing"),
    ],
)
def test_a_mistake_gets_a_line_or_two_and_writes_nothing(arguments, named, toy, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments)
    assert result.status and not result.out
    assert named in result.err and result.err.count("\n") <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command", ["list", "export", "bench", "tune --shape 1x64x64", "tune --shape 1x64x64 --dry-run"]
)
def test_a_damaged_database_is_named_and_left_untouched(command, cli, tmp_path):
    (path := tmp_path / "notes.db").write_text("not a database")
    result = cli(*command.split(), "--db", path)
    assert result.status and "notes.db is damaged" in result.err
    assert path.read_text() == "not a database"


def test_a_recording_does_not_replace_a_database(toy, cli, tmp_path):
    cli("merge", table(tmp_path / "table.json", winner()), "--db", path := tmp_path / "other.db")
    result = cli("tune", "--shape", "1x64x64", "--record", path)
    assert result.status == 1 and "other.db is a database" in result.err


def test_a_locale_without_the_micro_sign_still_gets_its_table():
    result = python(
        "from tunegen.cli import main; main()", "lookup", *SHAPE, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "w4a16 16x4096x4096" in result.stdout


@pytest.mark.parametrize(
    ("output", "complaint"),
    [
        ("os.open('/dev/full', os.O_WRONLY)", "tunegen: cannot write the output: No space left on device\n"),
        ("closed_pipe", ""),
    ],
)
def test_output_that_cannot_be_written_gets_a_line_at_most(output, complaint):
    code = f"""
import os, tunegen.cli
reader, closed_pipe = os.pipe()
os.close(reader)
os.dup2({output}, 1)
tunegen.cli.main()
"""
    result = python(code, "lookup", *SHAPE, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (result.returncode, result.stderr) == (1, complaint)


@pytest.mark.parametrize("gpu", ["H100", "sm_80", "RTX 4090"])
def test_the_built_in_families_serve_and_render_every_m(gpu, cli):
    answers = cli("lookup", "--shape", "m=1..4096,n=4160,k=4096", "--gpu", gpu, "--json").data
    assert len(answers) == 11
    for answer in answers:
        rendered = cli("render", "--shape", f"{answer['problem']['m']}x4160x4096", "--gpu", gpu, "--json").data
        assert (rendered["template"], rendered["config"]) == (answer["template"], answer["config"])
        assert "__global__" in rendered["source"]


def test_lookup_answers_for_each_gpu(cli):
    answers = cli(
        "lookup", "--shape", "1x4096x4096", "--gpu", "sm_80", "--gpu", "sm_89", "--gpu", "SM80", "--json"
    ).data
    assert [answer["gpu"]["arch"] for answer in answers] == ["sm_80", "sm_89"]


@pytest.mark.parametrize(("format", "op"), [("FP8", "w8a16"), ("int8", "w8a16"), ("nvfp4", "w4a16")])
def test_a_weights_format_tells_the_op(format, op, cli):
    assert cli("lookup", *SHAPE, "--format", format, "--json").data["op"] == op


def test_knobs_fields_and_values_may_be_typed_with_hyphens(cli):
    kernel = cli("render", *SHAPE, "--template", "w4a16-decode", "--knob", "split-k=2", "--json").data
    assert kernel["config"]["SPLIT_K"] == 2
    shape = "m=1,experts=8,top-k=2,hidden=64,intermediate=64,activation=GPT-OSS"
    answer = cli("lookup", "--op", "moe", "--shape", shape, "--gpu", "H100", "--json").data
    assert answer["problem"]["activation"] == "gpt_oss"


def test_a_new_database_does_not_take_a_folders_name(toy, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_DB", f"{tmp_path}/new/")
    table(tmp_path / "table.json", winner())
    assert "is a folder" in cli("merge", tmp_path / "table.json").err
    assert not (tmp_path / "new").exists()
