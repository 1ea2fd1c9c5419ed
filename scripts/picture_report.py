"""Make docs/report.png: `tunegen report` on the H100's shipped winners and kept trials, in Chromium. Needs no GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tunegen import files
from tunegen.tuning.kept_trials import folder_of, read_kept
from tunegen.tuning.store import Store, Trial
from tunegen.winners.tables import read_table

TABLE = files.SHIPPED_TABLES / "h100.json"
PICTURE = Path(__file__).parents[1] / "docs" / "report.png"
WIDTH, HEIGHT = 1640, 1105

# Kept trials have lost their order, so a plot of the search's progress would show one that never happened.
WITHOUT_PROGRESS = """<style>
section:has(#progress) { display: none }
body { max-width: none }
main { grid-template-columns: minmax(0, 11fr) minmax(0, 10fr) minmax(0, 12fr) }
</style>"""


def store_kept_trials(database, gpu):
    trials = []
    for kept in read_kept(folder_of(TABLE)):
        candidate = kept.op, kept.problem, gpu, kept.template, kept.config
        outcome = kept.status, None, kept.time_us, kept.chained_us, kept.spaced_us
        trials.append(Trial(*candidate, *outcome, "", "", "", measured_at=f"{kept.measured}T00:00:00Z", run="kept"))
    with Store(database) as store:
        store.add_trial(*trials)


def photograph(browser, page):
    page.write_text(page.read_text("utf-8").replace("</head>", f"{WITHOUT_PROGRESS}</head>", 1), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    shot = [f"--user-data-dir={page.parent / 'profile'}", f"--window-size={WIDTH},{HEIGHT}", f"--screenshot={PICTURE}"]
    subprocess.run([browser, *flags, *offline, *shot, page.as_uri()], check=True, capture_output=True)


def main():
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        sys.exit("this needs Chromium")
    os.environ.pop("TUNEGEN_TABLE", None)
    gpu = read_table(TABLE)[0].gpu
    with tempfile.TemporaryDirectory() as folder:
        database, page = Path(folder, "kept.db"), Path(folder, "report.html")
        store_kept_trials(database, gpu)
        report = ["report", "--gpu", gpu.name, "--db", database, "-o", page]
        subprocess.run([sys.executable, "-m", "tunegen", *report], check=True)
        photograph(browser, page)
    print(f"Wrote {PICTURE}: {PICTURE.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
