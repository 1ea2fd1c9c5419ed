import itertools
import math
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from support.stored_rows import A100, DEFAULT, H100, problem, store, table, trial, winner

from tunegen.reports.page.data import report_data
from tunegen.tuning.store import Store

pytestmark = pytest.mark.usefixtures("toy")

MARKUP = "</script><img src=x onerror=alert(1)><b>"


def search():
    """STAGES decides the time, TILE does a little, and UNPACK does nothing."""
    for stages, tile, unpack in itertools.product([4, 3, 2, 1], [16, 32, 64], ["shift", "table"]):
        yield trial(config={"TILE": tile, "STAGES": stages, "UNPACK": unpack}, time_us=6.0 * stages * (1 + tile / 64))


def test_the_share_is_of_the_tighter_limit():
    large = problem(2048)
    store(winner(), winner(large, time_us=100.0), winner(large, gpu=replace(H100, name="Unknown"), floor_us=None))
    small, big, unknown = report_data()["winners"]
    assert (small["limit"], small["share"]) == ("floor", 0.5)
    assert (big["limit"], big["share"]) == ("peak", pytest.approx(2 * 2048 * 4096 * 4096 / 989e12 / 100e-6))
    assert "share" not in unknown


def test_knobs_are_ranked_by_their_effect():
    store(winner(), *search())
    knobs = report_data()["winners"][0]["knobs"]
    assert [knob["knob"] for knob in knobs] == ["STAGES", "TILE", "UNPACK"]
    assert knobs[0]["effect"] > 0.8 and knobs[2]["effect"] == 0
    assert knobs[0]["best_us"]["2"] == 15.0


def test_one_very_slow_trial_does_not_hide_the_knobs():
    store(winner(), *search(), trial(config={"TILE": 16, "STAGES": 4, "UNPACK": "other"}, time_us=1e6))
    first = report_data()["winners"][0]["knobs"][0]
    assert first["knob"] == "STAGES" and first["effect"] > 0.8


def test_a_slice_of_a_gpu_is_not_held_to_the_whole_ones_peak():
    store(winner(gpu=replace(A100, name="NVIDIA A100-SXM4-80GB MIG 1g.10gb", sms=14)))
    assert report_data()["winners"][0]["peak_tflops"] is None


def test_failures_are_counted_by_cause_even_where_nothing_won():
    store(*(trial(time_us=None, status="wrong", reason=f"row {row} is off by 1e-{row}\nmore") for row in (7, 12)))
    store(trial(time_us=None, status="timeout", reason=None, gpu=A100))
    assert [(cause["count"], cause["status"]) for cause in report_data()["failures"]] == [(2, "wrong"), (1, "timeout")]
    assert [cause["status"] for cause in report_data(gpu="sm_80")["failures"]] == ["timeout"]


@pytest.fixture
def browse(tmp_path, cli):
    """Writes the report and opens it in Chromium. Returns the page's elements as drawn, and the console's lines."""
    pytest.importorskip("plotly")
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("needs Chromium")

    def open_report(fragment="", appended=""):
        page = tmp_path / "report.html"
        assert cli("report", "-o", page).status == 0
        page.write_bytes(page.read_bytes().replace(b"</body>", appended.encode() + b"</body>"))
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--enable-logging=stderr"]
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        command = [browser, *flags, *offline, f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
        result = subprocess.run([*command, page.as_uri() + fragment], capture_output=True, text=True, timeout=120)
        console = [line for line in result.stderr.splitlines() if ":CONSOLE" in line]
        return re.sub(r"<(script|style).*?</\1>", "", result.stdout, flags=re.DOTALL), console

    return open_report


def test_an_empty_report_opens_and_any_request_would_reach_the_console(browse):
    page, console = browse(appended='<img src="probe.png">')
    assert "No winners yet" in page
    assert console and all("probe.png" in line and "Content Security Policy" in line for line in console)


def test_a_thousand_problems_open_with_every_plot_and_a_quiet_console(browse, shipped):
    shapes = itertools.product(range(4096, 4096 + 250 * 64, 64), (1, 16, 256, 2048))
    table(shipped / "h100.json", *(winner(problem(m, n), time_us=6 * math.sqrt(m)) for n, m in shapes))
    store(*search())
    with Store() as opened:
        opened.add_benchmark(problem(), H100, "tinygemm", 20.0, 22.0)
    typing = "<script>element('filter').value = 'X4160x'; element('filter').dispatchEvent(new Event('input'))</script>"
    page, console = browse("#2", typing)
    assert console == []
    assert page.count('<a href="#') == 1000 and page.count('hidden=""') == 996
    for label in ["peak, 989 TFLOP/s", "tinygemm", "floor", "best so far", "STAGES = 2"]:
        assert re.search(f"<text[^>]*>{label}", page), label


def test_the_page_opens_on_the_fullest_shape_and_a_heading_sorts(browse):
    fuller = [problem(m, 8192) for m in (1, 16)]
    store(winner(), *search(), winner(fuller[0], time_us=9.0), winner(fuller[1], time_us=7.0), trial(fuller[1]))
    page, console = browse(appended="<script>document.querySelector('[data-key=time_us]').click()</script>")
    assert console == []
    assert re.findall(r'<a href="#\d">w4a16 (\d+x\d+)', page) == ["1x8192", "16x8192", "16x4096"]
    assert re.search(r'class="chosen">\s*<td><a[^>]*>w4a16 16x8192', page)


def test_names_stay_text_in_the_page(browse):
    gpu, configs = replace(H100, name=MARKUP), [DEFAULT | {MARKUP: value} for value in (MARKUP, 1)]
    store(winner(gpu=gpu, template=MARKUP, config=configs[0]), winner(gpu=gpu, op=MARKUP, problem={}))
    store(*(trial(gpu=gpu, template=MARKUP, config=config) for config in configs))
    store(trial(gpu=gpu, time_us=None, reason=MARKUP))
    page, console = browse(appended="<script>location.hash = 1; show(); location.hash = 2; show()</script>")
    assert console == []
    assert re.search("<text[^>]*>&lt;/script&gt;&lt;img src=x onerror=alert\\(1\\)&gt;&lt;b&gt;", page)
    assert not re.search("<(img|b)[ >]", re.sub('"[^"]*"', "", page))
