"""What holds for every command: its output is whole or it fails, and no argument or input is lost."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import typer
from support.stored_rows import H100, snapshot, store, table, winner

import tunegen
from tunegen.cli import application
from tunegen.errors import InvalidValue
from tunegen.files import Destination, read_bytes, read_text, user_path

ROOT = Path(__file__).parents[2]
SWEEP = ROOT / "tests" / "samples" / "sweep_v1.csv"
SHAPE = "--shape 16x4096x4096"
COMMANDS = typer.main.get_command(application()).commands


def shell(line, folder, **variables):
    """`tunegen` in `line` is this checkout's."""
    function = f'tunegen() {{ "{sys.executable}" -m tunegen "$@"; }}'
    env = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(["bash", "-c", f"{function}; {line}"], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("unbuffered", ["1", ""])
@pytest.mark.parametrize("command", ["export", "export -o -", "list --json", f"render {SHAPE} --gpu H100", "tune -h"])
def test_a_short_write_fails_the_command(command, unbuffered, tmp_path):
    done = shell(f"ulimit -f 1; tunegen {command} > out", tmp_path, PYTHONUNBUFFERED=unbuffered)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "tunegen: cannot write the output: File too large")


def test_a_short_write_fails_an_export_from_python(tmp_path):
    code = "import tunegen; tunegen.export('-')"
    done = shell(f'ulimit -f 1; "{sys.executable}" -u -c "{code}" > out', tmp_path)
    assert done.returncode == 1 and "TunegenError: cannot write the output: File too large" in done.stderr


def test_a_short_write_leaves_the_old_file(tmp_path):
    (tmp_path / "table.json").write_text("old")
    done = shell("ulimit -f 1; tunegen export -o table.json", tmp_path)
    assert (done.returncode, done.stderr) == (1, "tunegen: cannot write table.json: File too large\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_closed_stdout_fails_only_a_command_that_prints(tmp_path):
    done = shell("tunegen export >&-", tmp_path)
    assert (done.returncode, done.stderr) == (1, "tunegen: cannot write the output: Bad file descriptor\n")
    assert shell("tunegen export -o table.json >&-", tmp_path).returncode == 0
    assert json.loads((tmp_path / "table.json").read_text())["entries"]


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_note_that_cannot_be_written_spoils_no_data(redirection, tmp_path):
    done = shell(f"tunegen list --json --db missing.db {redirection}", tmp_path)
    assert done.returncode == 0 and json.loads(done.stdout)["entries"]
    failed = shell(f"tunegen list --op conv {redirection}", tmp_path)
    assert (failed.returncode, failed.stdout) == (1, "")


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_an_output_that_leads_to_a_log_is_appended(name, tmp_path):
    assert shell(f"echo earlier > log; tunegen export -o {name} >> log", tmp_path).returncode == 0
    assert (tmp_path / "log").read_text().startswith('earlier\n{"format"')


WRITERS = ["export -o", "report -o", f"trace {SHAPE} -o", f"tune {SHAPE} --record"]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("user.db", "is the database"),
        ("other.db --db other.db", "is the database"),
        ("link", "is the database"),
        ("user.db-journal", "is the database"),
        ("new/", "is a folder"),
        ("loop", "symbolic links"),
        ("x" * 300, "too long"),
        ("~nobody-here/a", "no folder"),
    ],
    ids=lambda value: value[:20],
)
def test_an_output_that_would_do_harm_or_fail_is_refused_at_once(writer, output, reason, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("user.db")
    Path("loop").symlink_to("loop")
    result = cli(*writer.split(), *output.split())
    assert result.status == 1 and reason in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "loop"]


@pytest.mark.parametrize("writer", [*WRITERS[1:], "export --gpu H100 -o", "export --format python -o"])
def test_an_output_does_not_replace_the_served_table_or_an_authors_file(writer, toy, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_TABLE", str(table(tmp_path / "table.json", winner())))
    before = snapshot(tmp_path)
    assert "is an input" in cli(*writer.split(), tmp_path / "table.json").err
    assert snapshot(tmp_path) == before
    template = tunegen.ops.families()["toy"].template_path
    assert "is an input" in cli(*writer.split(), template, "--from", template.parent).err


def test_a_recording_does_not_replace_the_workload_that_it_is_of(cli, tmp_path):
    (path := tmp_path / "served").write_text('{"version": 1, "op": "w4a16", "problem": {"m": 1, "n": 64, "k": 64}}')
    assert "served is an input" in cli("tune", "--workload", path, "--record", path).err


def test_a_database_does_not_take_the_name_of_a_folder(toy, cli, tmp_path):
    result = cli("merge", table(tmp_path / "table.json", winner()), "--db", f"{tmp_path}/new/")
    assert result.status == 2 and "new/ is a folder" in result.err
    assert not (tmp_path / "new").exists()


READERS = ["replay", "merge", "list --from", "tune --dry-run --model", "tune --dry-run --workload"]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("path", ["~tunegen.db", "~nobody-here/a", "loop", "x" * 5000, "file/a"], ids=len)
def test_a_path_that_leads_nowhere_gets_a_line(reader, path, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    Path("file").touch()
    result = cli(*reader.split(), path)
    assert result.status == 1 and result.err.count("\n") == 1 and not result.out


def test_a_tilde_that_names_no_user_is_part_of_a_name_as_in_a_shell(toy, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cli("merge", table(tmp_path / "table.json", winner()), "--db", "~tunegen.db").status == 0
    assert (tmp_path / "~tunegen.db").is_file()
    assert user_path("~/a") == tmp_path / "home" / "a"


@pytest.mark.parametrize("given", [None, 3, b"a", "", "a\0"])
@pytest.mark.parametrize("use", [user_path, Destination, lambda given: read_bytes(given, 9)])
def test_what_is_no_path_is_refused(use, given):
    with pytest.raises(InvalidValue, match="is not a path"):
        use(given)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, end, tmp_path):
    (path := tmp_path / "text").write_bytes(f"// 2 µs{end}x{end}".encode(encoding))
    assert read_text(path, 100) == "// 2 µs\nx\n"


def test_an_endless_file_is_refused_at_its_limit():
    with pytest.raises(InvalidValue, match="/dev/zero is larger than the limit of 4 MiB"):
        read_text("/dev/zero", 2**22)


def single_options():
    for name, command in COMMANDS.items():
        for option in command.params:
            if option.opts[0].startswith("-") and not option.is_flag and not option.multiple:
                yield name, option.opts[0]


def test_no_command_drops_a_repeated_option_or_takes_an_empty_one(cli):
    options = list(single_options())
    assert ("render", "--gpu") in options
    for command, option in options:
        assert "not both '1' and '2'" in cli(command, option, "1", f"{option}=2").err, (command, option)
        assert "it is empty" in cli(command, option, "").err, (command, option)


def test_a_repeated_option_may_agree_with_itself(cli):
    lookup = ["lookup", *SHAPE.split(), "--gpu", "H100"]
    assert cli(*lookup, "--gpu=H100", "--zero-point", "--zero-point").status == 0
    assert cli(*lookup, "--zero-point", "--no-zero-point").status == 2
    assert "gives Bias twice" in cli("export", "--format", "cpp", "--variant", "bias=true,Bias=false").err
    assert cli("export", "--format", "JSON", "--json").status == 0
    assert "not both 'a' and 'b'" in cli("export", "-oa", "--output", "b").err


@pytest.mark.parametrize("arch", ["sm_999", "sm_85"])
@pytest.mark.parametrize(
    "command",
    ["list --gpu", "export --gpu", f"lookup {SHAPE} --gpu", f"render {SHAPE} --gpu", f"tune {SHAPE} --dry-run --arch"],
)
def test_an_imaginary_architecture_is_refused(command, arch, cli):
    result = cli(*command.split(), arch)
    assert result.status == 1 and f"'{arch}' is not an architecture" in result.err


@pytest.mark.parametrize(
    "command",
    ["list", "list --gpu nothing", "export", f"lookup {SHAPE} --gpu odd", f"render {SHAPE} --gpu odd", "report --json"],
)
def test_escape_codes_in_a_row_reach_no_terminal(command, toy, cli):
    store(winner(gpu=replace(H100, name="odd \x1b[2J \x9b2J \x07 \r")))
    result = cli(*command.split())
    assert "odd" in (shown := result.out + result.err)
    assert not set(shown) & set("\x1b\x9b\x07\r")


def test_a_small_recording_is_read_in_a_small_address_space(tmp_path):
    done = shell(f"ulimit -v 1000000; tunegen replay {SWEEP} --seeds 1 --json", tmp_path, OMP_NUM_THREADS="1")
    assert json.loads(done.stdout)["configs"] == 4
