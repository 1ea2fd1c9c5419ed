from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import print_json, print_note


def command(
    output: Annotated[str, Option("--output", "-o", metavar="PATH", help="The page to write.")] = "report.html",
    op: options.OpFilter = None,
    gpu: options.Gpus = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: Annotated[bool, Option("--json", help="Print the page's data, and write no page.")] = False,
) -> None:
    """Write one HTML page on the winners and their searches.

    The page works offline. It needs the `report` extra.

    \b
    tunegen report -o report.html
    """
    from tunegen.reports.page import write_report
    from tunegen.reports.page.data import report_data

    options.load_folders(folders)
    if as_json:
        print_json(report_data(db, gpu, op))
    else:
        write_report(output, db, gpu, op)
        print_note(f"Wrote {output}")
    options.note_missing(db)
