"""Ordinary changes to an op, a space or a template, and what becomes of the rows that were stored before them."""

import dataclasses
import shutil
from pathlib import Path
from unittest import mock

import pytest
from support.stored_rows import DEFAULT, H100, TOY_SPACE, problem, store, table, trial, winner

import tunegen
from tunegen import files
from tunegen.kernels import compiler, templating
from tunegen.kernels.launch import Pass
from tunegen.kernels.space import read_space
from tunegen.ops import families, get_op, read_families
from tunegen.reports.page.data import report_data
from tunegen.tuning.merging import merge
from tunegen.tuning.store import Store
from tunegen.winners.catalog import CATALOG
from tunegen.winners.database import StoredWinners
from tunegen.winners.freshness import kernel_of, restamped, status_of
from tunegen.winners.sources import file_rows

SAMPLES = Path(__file__).parents[1] / "samples"
UNUSED_FUNCTION = "constexpr bool", "__device__ int unused() { return 1; }\nconstexpr bool"


def served(**fields):
    return tunegen.lookup(m=16, n=4096, k=4096, gpu="H100 80GB", **fields)


def add_a_field(monkeypatch):
    op = get_op("w4a16")
    monkeypatch.setattr(type(op), "fields", {**op.fields, "layout": tunegen.OneOf("plain", "tiled")})
    CATALOG.refresh()


@pytest.fixture
def edit_space(toy):
    def edit(old, new):
        assert old in TOY_SPACE
        (families()["toy"].template_path.parent / "toy.toml").write_text(TOY_SPACE.replace(old, new))
        toy()

    return edit


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("change", ["knob", "field", "launch field", "function name"])
def test_the_shipped_winners_outlive_an_ordinary_change(change, tmp_path, monkeypatch):
    sample = list(file_rows(files.SHIPPED_TABLES / "h100.json").values())[::40]
    table(tmp_path / "sample.json", *map(restamped, sample))  # the compiler here may not be the one that stamped them
    before = served()
    templates = shutil.copytree(files.TEMPLATES, tmp_path / "templates")
    spaces = shutil.copytree(files.SEARCH_SPACES, tmp_path / "spaces")
    if change == "knob":
        for path in spaces.glob("*.toml"):
            path.write_text(path.read_text() + "\n[knobs.SPARE]\nvalues = [0, 1]\n")
    elif change == "field":
        add_a_field(monkeypatch)
    elif change == "launch field":
        extended = dataclasses.make_dataclass("Pass", [("priority", int, 0)], bases=(Pass,), frozen=True)
        monkeypatch.setattr(templating, "Pass", extended)
    else:
        for path in templates.rglob("*.j2"):
            path.write_text(path.read_text().replace("await_predecessor", "wait_for_the_last_kernel"))
    with mock.patch.dict(families(), read_families(spaces, templates)):
        CATALOG.refresh()
        rows = list(file_rows(tmp_path / "sample.json").values())
        assert [status_of(row) for row in rows] == ["fresh"] * len(sample)
        if change == "function name":
            assert any(kernel_of(row).code_hash != row.code_hash for row in rows)
        else:
            assert served() == before._replace(config=before.config | ({"SPARE": 0} if change == "knob" else {}))


@pytest.mark.parametrize(("keys", "value"), [("", 2), (", default = 8", 8), (", default = 8, absent = 4", 4)])
def test_a_row_that_lacks_a_knob_takes_its_absent_value_or_else_its_default(edit_space, keys, value):
    store(winner(), trial())
    edit_space("[knobs]", f"[knobs]\nWARPS = {{ values = [2, 4, 8]{keys} }}")
    assert (served().match, served().config["WARPS"]) == ("exact", value)
    with Store() as opened:
        rows = [opened.winner(problem(), H100), *opened.trials(problem(), H100)]
    assert [row.config["WARPS"] for row in rows] == [value, value]


def test_a_replaced_value_is_read_as_its_successor_and_the_hash_says_if_that_is_the_same(edit_space):
    store(winner())
    edit_space('["shift", "table"]', '["mask", "table"], replaced = { shift = "mask" }')
    assert (served().match, served().config["UNPACK"]) == ("exact", "mask")
    edit_space("[1, 2, 3, 4]", "[1, 3, 4], replaced = { 2 = 3 }")
    assert (served().match, served().config["STAGES"]) == ("stale", 3)


def test_a_retired_knob_is_left_out(edit_space):
    store(winner(config=winner().config | {"WARPS": 4}))
    assert served().match == "default"
    edit_space("[knobs]", 'retired = ["WARPS"]\n[knobs]')
    assert served() == ("toy", winner().config, 6.0, "exact")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[knobs.A]\nvalues = [1, 2]\nabsent = 3", "its absent, 3, is not among"),
        ("[knobs.A]\nvalues = [1, 2]\nabsent = 1.0", "its absent, 1.0, is not among"),
        ("[knobs.A]\nvalues = [1, 2]\nreplaced = { 4 = 3 }", "must map old values to listed ones"),
        ("[knobs.A]\nvalues = [1, 2]\nreplaced = { 1 = 2 }", "1 is replaced, but still among"),
        ('retired = ["A"]\n[knobs.A]\nvalues = [1]', "no longer has"),
        ("[knobs.A]\nvalues = [0.5, inf]", "finite numbers"),
    ],
)
def test_a_mistake_in_how_old_rows_read_is_located(text, cause, tmp_path):
    (tmp_path / "a.toml").write_text(f'op = "w4a16"\n{text}')
    with pytest.raises(tunegen.TunegenError, match=rf"a\.toml:2: .*{cause}"):
        read_space(tmp_path / "a.toml")


@pytest.mark.parametrize(("stored", "read"), [(0.25, 0.25), (1.0, 1.0), (1, 1.0)])
def test_a_float_knob_goes_through_a_database_and_a_table(edit_space, tmp_path, stored, read):
    row = winner(config=winner().config | {"SHARE": stored})
    edit_space("[knobs]", "[knobs]\nSHARE = { values = [0.5, 0.25, 1.0] }")
    for path in (store(row), table(tmp_path / "table.json", row)):
        assert [repr(each.config["SHARE"]) for each in file_rows(path).values()] == [repr(read)]
    assert served().match == "exact"


def test_a_row_that_lacks_a_field_is_of_its_default_everywhere(toy, shipped, tmp_path, monkeypatch):
    table(shipped / "h100.json", winner(stages=4))
    path, older = store(winner(), trial()), table(tmp_path / "older.json", winner(time_us=7.0))
    add_a_field(monkeypatch)
    store(trial(config=DEFAULT | {"STAGES": 2}, measured_at="2026-02-01T00:00:00Z"))
    assert [(each.match, each.config["STAGES"]) for each in (served(), served(layout="tiled"))] == [
        ("exact", 2),
        ("nearest", 2),
    ]
    assert CATALOG.visible_winners() == [winner()]
    with Store() as opened:
        assert opened.winner(problem(), H100) == winner()
        assert [each.config["STAGES"] for each in opened.trials(problem(), H100)] == [1, 2]
        assert opened.trials(problem(layout="tiled"), H100) == []
    assert report_data()["winners"][0]["trials"] == 2
    assert merge([older])["winners"] == 0

    store(winner(stages=3, time_us=8.0))
    assert CATALOG.visible_winners() == [winner(stages=3, time_us=8.0)]
    assert len(StoredWinners(path)) == 2  # the old row is still there for the old op


def test_a_users_row_stays_fresh_while_its_binary_is_unchanged_and_a_lookup_never_compiles(toy, cache, cli):
    store(restamped(winner()))
    shutil.rmtree(cache)
    toy(*UNUSED_FUNCTION)
    with mock.patch.object(compiler, "compile_cubin", side_effect=AssertionError):
        assert served().match == "stale"
    assert cli("list", "--json").data["entries"][0]["status"] == "fresh"
    CATALOG.refresh()
    with mock.patch.object(compiler, "compile_cubin", side_effect=AssertionError):
        assert served().match == "exact"
    for edit in [("x[0]", "x[1]"), ("], 32)", "], 64)"), ("y[0] =", "not C++")]:
        toy(*edit)
        assert cli("list", "--json").data["entries"][0]["status"] == "stale"


@pytest.mark.parametrize("binary_hash", [None, "12.0:0123456789abcdef"])
def test_without_a_hash_from_this_compiler_the_cache_must_have_the_measured_source(toy, cache, binary_hash):
    row = winner(binary_hash=binary_hash)
    compiler.cached_binary(kernel_of(row), H100.arch)  # as tuning does
    toy("x[0]", "x[1]")
    assert status_of(row) == "stale"
    toy(*UNUSED_FUNCTION)
    assert status_of(row) == "fresh"
    shutil.rmtree(cache)
    store(row)
    assert (status_of(row), served().config) == ("stale", row.config)


def test_a_version_2_database_still_reads(toy):
    (row,) = file_rows(SAMPLES / "database_v2.db").values()
    assert row == winner(code_hash="0123456789abcdef", binary_hash="13.0:fedcba9876543210")
