import csv
import gzip
import json
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tunegen.errors import InvalidValue, TunegenError
from tunegen.kernels.candidate import Candidate
from tunegen.tuning import recordings
from tunegen.tuning.recordings import read_recording
from tunegen.tuning.recordings.sweeps import write_sweep

SAMPLE = Path(__file__).parents[2] / "samples" / "sweep_v1.csv"
SWEEP = SAMPLE.read_text()
ROWS = [
    (Candidate("mma", {"BLOCK_M": 16, "UNPACK": "lop3", "SWAP": True}), "ok", 4.5, 2.0),
    (Candidate("mma", {"BLOCK_M": 32, "UNPACK": "prmt", "SWAP": False}), "ok", 1250.0, 2.0),
    (Candidate("mma", {"BLOCK_M": 64, "UNPACK": "lop3", "SWAP": True}), "wrong", None, None),
    (Candidate("decode", {"SPLIT_K": 1}), "duplicate", 9.0, 4.0),
]
SCORES = list(zip([row[0] for row in ROWS], [3.0, 50.0, None, 6.0], strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "recording"
        content = json.dumps(content) if isinstance(content, dict | list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        recording = read_recording(path)
        return [(candidate, recording.score(candidate)) for candidate in recording.candidates]

    return read


def each_line(change):
    return "\n".join(map(change, SWEEP.splitlines()))


def test_a_written_sweep_is_the_stored_sample_and_reads_back_with_its_types(tmp_path, read):
    write_sweep(tmp_path / "sweep.csv", iter(ROWS))
    assert (tmp_path / "sweep.csv").read_text() == SWEEP
    assert repr(read(SWEEP)) == repr(SCORES)


TRICKY = ["=1+1", "@x", "-y", "+1", "1", "1.0", "1,024", "True", "", " a ", "'a'", 'a,"b"\r\nc', "\\", "µ", "total"]
values = st.sampled_from(TRICKY) | st.text(max_size=4) | st.integers(2, 2**40) | st.integers(-9, -1) | st.booleans()
configs = st.dictionaries(st.sampled_from(["A", "STATUS", "TEMPLATE", "CHAINED_US"]), values, min_size=1)
candidates = st.builds(Candidate, st.sampled_from(["total", "=f", "16"]), configs)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@example(written=[Candidate("total", {"A": value}) for value in [1, *TRICKY]])
@given(written=st.lists(candidates, min_size=1, max_size=8, unique=True))
def test_whatever_is_written_reads_back_and_holds_no_formula(tmp_path, written):
    write_sweep(path := tmp_path / "sweep.csv", [(each, "ok", time, time) for time, each in enumerate(written, 1)])
    recording = read_recording(path)
    assert [recording.score(each) for each in written] == list(range(1, len(written) + 1))
    with path.open(newline="", encoding="utf-8") as file:
        assert not [cell for row in csv.reader(file) for cell in row if re.match(r"[=+@\t\r]|-\D", cell)]


def test_a_knob_of_fractions_reads_back_as_numbers(tmp_path, read):
    written = [Candidate("f", {"A": value}) for value in (0.5, 1.0, -2.25, 1e-05)]
    write_sweep(path := tmp_path / "sweep.csv", [(each, "ok", 2.0, 2.0) for each in written])
    european = path.read_text().replace(",", ";").replace(".", ",")
    assert read(path.read_text()) == read(european) == [(each, 2.0) for each in written]


def test_an_older_sweep_with_unquoted_text_keeps_every_row(read):
    rows = 'total,1,ok,1,1\nk,=1+1,ok,2,2\nk,"a,""b""\nc",ok,3,3\nk,1.0,ok,4,4\nk,1,ok,5,5\n'
    found = read("template,A,status,chained_us,spaced_us\n" + rows)
    assert [config["A"] for (_, config), _ in found] == [1, "=1+1", 'a,"b"\nc', "1.0", 1]


def test_a_windows_1252_sweep_keeps_its_numbers_and_tells_its_names_apart(read):
    found = read("A;B;chained_us;spaced_us\né;1\xa0024;1\xa0000,0;10,0\nè;1\xa0024;2,0;8,0\n".encode("cp1252"))
    assert [(config["B"], score) for (_, config), score in found] == [(1024, 100.0), (1024, 4.0)]


def test_a_sweep_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(TunegenError, match=r"cannot write .*missing"):
        write_sweep(tmp_path / "missing" / "sweep.csv", ROWS)


SAVED = {
    "gzip": gzip.compress(SWEEP.encode()),
    "bom and crlf": SWEEP.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": SWEEP.replace("\n", "\r"),
    "utf-16 with tabs": SWEEP.replace(",", "\t").encode("utf-16"),
    "windows-1252 title": f"Messung, µs\n\n{SWEEP},,,\n".encode("cp1252"),
    "decimal commas": "sep=;\n" + SWEEP.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "thousands": SWEEP.replace("1250.000", '"1,250.000"'),
    "quoted and spaced": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "retyped": SWEEP.replace("True", "TRUE").replace("16", "16.0").replace("chained_us", "Chained us"),
    "columns reversed": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "unnamed index": each_line(lambda line: f"{'' if 'status' in line else len(line)},{line}"),
    "notes": each_line(lambda line: f"{line},{'remark' if 'status' in line else len(line)}"),
    "total": SWEEP + "Total,112,,,1,,1263.5,8\n",
    "joined": SWEEP + SWEEP,
    "a failure with times": SWEEP.replace("wrong,,", "wrong,0.1,0.1"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_sweep_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED[form]) == SCORES


@pytest.mark.parametrize("row", ["1,024;2.0;8.0", "1.024;2,0;8,0", "1\xa0024;2,0;8,0"])
def test_a_knob_with_a_thousands_separator_stays_a_number(read, row):
    assert read(f"BLOCK_K;chained_us;spaced_us\n{row}\n") == [(("kernel", {"BLOCK_K": 1024}), 4.0)]


def test_a_sweep_needs_neither_template_nor_status(read):
    assert read("A,chained_us,spaced_us\n1,2,8\n2,,\n") == [(("kernel", {"A": 1}), 4.0), (("kernel", {"A": 2}), None)]


def test_kernel_tuners_failures_in_each_spelling_and_its_unclosed_cache(read):
    results = [{"time": 1.5}, {"time": "RuntimeFailedConfig"}, {"__error__": "InvalidConfig"}, {"time": 1e20}]
    cache = {str(x): {"x": x, "tile": [1, 2], "compile_time": 3} | result for x, result in enumerate(results)}
    text = json.dumps({"tune_params_keys": ["x", "tile"], "cache": cache})
    expected = [(("kernel", {"x": x, "tile": "[1, 2]"}), score) for x, score in enumerate([1.5, None, None, None])]
    assert read(text) == read(text[:-2] + ",\n") == read(gzip.compress(text.encode("utf-16"))) == expected


def test_t4_is_scored_by_time_and_leaves_out_what_its_constraints_did(read):
    measurements = [{"name": "energy", "value": 9}, {"name": "time", "value": 2}]
    results = [
        {"configuration": {"x": x}, "invalidity": invalidity, "measurements": measurements}
        for x, invalidity in enumerate(["correct", "correctness", "constraints"])
    ]
    assert read({"results": results}) == [(("kernel", {"x": 0}), 2.0), (("kernel", {"x": 1}), None)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "neither a CSV sweep"),
        (bytes(range(256)), "neither a CSV sweep"),
        (gzip.compress(SWEEP.encode(), mtime=0)[:-12], "ended before"),
        ("A,chained_us,spaced_us\n", "no config"),
        ("chained_us,spaced_us\n1,1\n", "no column for a knob"),
        ("A,A,chained_us,spaced_us\n", "two columns named 'A'"),
        (SWEEP[:-10], "line 5 has 7 cells"),
        (SWEEP.replace("4.500", "-4.5"), "line 2: chained_us is '-4.5'"),
        (SWEEP.replace("4.500", "fast"), "line 2: chained_us is 'fast'"),
        (SWEEP.replace("1250.000", '"1,250"'), "line 3: chained_us is '1,250'"),
        ('{"cache": [', "not valid JSON"),
        ([1], "neither Kernel Tuner's"),
        ({"cache": {}}, "'tune_params_keys' is missing"),
        ({"results": [1]}, "'results' is not laid out"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 35 else "",
)
def test_a_bad_file_is_named_with_its_fault(read, content, reason):
    with pytest.raises(InvalidValue, match=f"recording: .*{re.escape(reason)}"):
        read(content)


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", len(SWEEP) - 1), ("MOST_CONFIGS", 3)])
def test_a_file_beyond_a_limit_is_refused_though_it_is_small_when_gzipped(read, monkeypatch, limit, value):
    monkeypatch.setattr(recordings, limit, value)
    with pytest.raises(InvalidValue, match="limit"):
        read(SAVED["gzip"])


HEADER = b"A,chained_us,spaced_us\n"
TOO_MUCH = {
    "blank lines": (lambda: b"\n" * 2**24, "first 1,000 lines"),
    "one line": (lambda: HEADER + b"," * 2**24, "65,536 characters"),
    "rows": (lambda: HEADER + b"1,1,1\n" * 100_001, "100,000 lines"),
    "knobs": (lambda: b"".join(b"K%d," % knob for knob in range(300)) + HEADER, "limit is 256"),
    "a cache": (lambda: b'{"cache": {' + b'"1": {"x": 1, "time": 1},' * 10**6, "100,000 configs"),
    "a T4 file": (lambda: b'{"results": [' + b'{"configuration": {}},' * 10**6, "100,000 configs"),
    "other JSON": (lambda: b"[" + b"[]," * 2**22, "neither Kernel Tuner's"),
    "bytes": (lambda: bytes(2**25 + 1), "32 MiB"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_file_past_a_limit_is_refused_before_it_is_held(kind, read, monkeypatch):
    monkeypatch.setattr(recordings, "MOST_CONFIGS", 100_000)
    monkeypatch.setattr(recordings, "MOST_BYTES", 2**25)
    make, reason = TOO_MUCH[kind]
    content = gzip.compress(make(), 1)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidValue, match=reason):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
