from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import print_json, print_note
from tunegen.errors import InvalidValue


def command(
    output: Annotated[str | None, Option("--output", "-o", metavar="PATH", help="The page. Else report.html.")] = None,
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

    if as_json and output is not None:
        raise InvalidValue("--json prints the page's data and writes no page, so it takes no --output")
    options.load_folders(folders)
    if as_json:
        print_json(report_data(db, gpu, op))
    else:
        output = "report.html" if output is None else output
        write_report(output, db, gpu, op)
        print_note(f"Wrote {output}")
    options.note_missing(db)
