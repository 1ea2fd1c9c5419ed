"""The report: one HTML page that holds its data, its script and Plotly, so that it works offline."""

from pathlib import Path

import jinja2

from tunegen.errors import TunegenError
from tunegen.files import Destination, StrPath
from tunegen.reports.page.data import report_data
from tunegen.winners.filters import GpuNames


def write_report(path: StrPath, db: StrPath | None = None, gpu: GpuNames = None, op: str | None = None) -> None:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise TunegenError("the report needs Plotly: install tunegen's `report` extra") from None
    destination = Destination(path, db=db)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    template = environment.get_template("page.html.j2")
    destination.write(template.render(data=report_data(db, gpu, op), plotly=get_plotlyjs()))
