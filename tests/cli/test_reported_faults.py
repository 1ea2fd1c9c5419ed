"""Faults that users of other tuners have met."""

import json
import os
import subprocess
import sys

from tunegen.files import SHIPPED_TABLES


def test_a_template_that_is_not_ascii_is_rendered_in_an_ascii_locale(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("new", "my_decode", "--like", "w4a16_decode").status == 0
    with (tmp_path / "my_decode/my_decode.cu.j2").open("a", encoding="utf-8") as template:
        template.write("\n// 4 µs → 3 µs\n")
    command = ["render", "--from", "my_decode", "--template", "my_decode", "--shape", "1x4096x4096", "--gpu", "sm_90a"]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-m", "tunegen", *command], capture_output=True, env=os.environ | locale)
    assert done.returncode == 0 and b"__global__" in done.stdout, done.stderr


def test_a_time_of_zero_does_not_become_a_winner(cli, tmp_path):
    table = json.loads(next(SHIPPED_TABLES.glob("*.json")).read_text())
    table["entries"] = [table["entries"][0] | dict.fromkeys(("time_us", "chained_us", "spaced_us"), 0.0)]
    (tmp_path / "zero.json").write_text(json.dumps(table))
    done = cli("merge", tmp_path / "zero.json", "--db", tmp_path / "all.db")
    assert done.status != 0 and "_us" in done.err
