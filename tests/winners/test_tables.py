import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.stored_rows import A100, H100, problem, table, winner

from tunegen.errors import InvalidValue
from tunegen.tuning.merging import merge
from tunegen.tuning.store import Store
from tunegen.winners import tables
from tunegen.winners.database import StoredWinners
from tunegen.winners.tables import dump_table, read_table

SAMPLES = Path(__file__).parents[1] / "samples"

pytestmark = pytest.mark.usefixtures("toy")


def test_the_same_winners_give_the_same_bytes_one_to_a_line():
    rows = [winner(problem(m)) for m in (4, 16, 128)]
    shuffled = [replace(row, config=dict(reversed(row.config.items())), time_us=6) for row in reversed(rows)]
    assert dump_table(shuffled) == dump_table(rows)
    assert [json.loads(line.rstrip(","))["problem"]["m"] for line in dump_table(rows).splitlines()[1:-1]] == [
        4,
        16,
        128,
    ]


def test_no_winners_and_odd_names_survive_a_round_trip(tmp_path):
    odd = winner(gpu=replace(H100, name='µ "GPU"\n\\\0'), default_us=None, floor_us=None)
    assert read_table(table(tmp_path / "table.json", odd)) == [odd]
    assert read_table(table(tmp_path / "table.json")) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_table_saved_by_an_editor_reads_the_same(encoding, tmp_path):
    rows = [winner(gpu=A100), winner()]
    text = json.dumps(json.loads(dump_table(rows)) | {"note": "mine"}, indent="\t", sort_keys=True)
    (tmp_path / "table.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_table(tmp_path / "table.json") == rows


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2 table, newer"),
        ("tunegen-table", "other", "not a tunegen table"),
        ("\n]}", "", "damaged"),
        ('"entries"', '"rows"', "missing required field `entries`"),
        ('"entries": [', '"entries": [7,', "entry 1: expected `object`, got `int`"),
        ('"time_us": 6.0', '"time_us": NaN', "damaged.*in line 2"),
        ('"time_us": 6.0', '"time_us": -1', "entry 1: time_us: expected `float` > 0"),
        ('"time_us": 6.0, ', "", "entry 1: object missing required field `time_us`"),
        ('"time_us": 6.0', '"time_us": "6"', "entry 1: time_us"),
        ('"TILE": 64', '"TILE": [64]', "entry 1: config"),
        ('"sms": 132', '"sms": 0', "entry 1: gpu"),
        ('"sm_90a"', '"sm_90a -I/"', "entry 1: gpu"),
        ('"toy"', '"\\ud800"', "damaged.*in line 2"),
        ('"m": 32', '"m": 16', "entry 2: an earlier entry"),
    ],
)
def test_a_faulty_table_is_refused_with_its_name_and_the_fault(old, new, cause, tmp_path):
    path = tmp_path / "table.json"
    path.write_text(dump_table([winner(), winner(problem(32), stages=3)]).replace(old, new))
    with pytest.raises(InvalidValue, match=rf"table\.json.*{cause}"):
        read_table(path)


def test_an_endless_file_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 2**20)
    with pytest.raises(InvalidValue, match="limit of 1 MiB"):
        read_table("/dev/zero")


def test_a_database_is_not_taken_for_a_damaged_table():
    with pytest.raises(InvalidValue, match="tunegen export"):
        read_table(SAMPLES / "database_v1.db")


def test_version_1_files_still_read():
    (row,) = read_table(SAMPLES / "table_v1.json")
    assert row == winner(code_hash="0123456789abcdef")
    assert list(StoredWinners(SAMPLES / "database_v1.db").values()) == [row]


def test_a_version_1_database_still_opens_for_writing_and_merges(tmp_path):
    (tmp_path / "old.db").write_bytes((SAMPLES / "database_v1.db").read_bytes())
    with Store(tmp_path / "old.db") as old:
        assert [trial.status for trial in old.trials(problem(), H100)] == ["ok", "wrong"]
    assert merge([SAMPLES / "database_v1.db"], tmp_path / "new.db") == {"winners": 1, "trials": 2, "benchmarks": 1}
