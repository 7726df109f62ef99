"""Excel workbooks, whose sheets are parsed like text tables."""

import contextlib
import datetime
import logging
import re
import zipfile
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import anndata

from skimpute.io._arguments import ReadOptions
from skimpute.io.formats._table import parse_table

#: A workbook's XML is held as Python objects, which take several times its size.
_MAX_XML_BYTES = 4 * 10**9


def _format_value(value: Any) -> str:
    if isinstance(value, datetime.date):
        # Excel converts gene symbols such as MARCH1 to dates, and displays them like this.
        return f"{value.day}-{value:%b}"
    text = "" if value is None else " ".join(str(value).splitlines())
    return '"' + text.replace('"', '""') + '"' if isinstance(value, str) else text


def _read_sheet_lines(sheet: Any) -> list[str]:
    # The declared dimensions may be wrong or huge.
    sheet.reset_dimensions()
    rows = [list(map(_format_value, row)) for row in sheet.iter_rows(values_only=True)]
    for row in rows:
        while row and not row[-1]:
            row.pop()
    width = max(map(len, rows), default=0)
    return ["\t".join(row + [""] * (width - len(row))) if row else "" for row in rows]


def read_workbook(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read the one visible sheet that holds a table of counts."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if (size := sum(entry.file_size for entry in archive.infolist())) > _MAX_XML_BYTES:
            raise ValueError(
                f"{path} unpacks to {size / 1e9:,.1f} GB; the limit is {_MAX_XML_BYTES // 10**9}. "
                "Save it as CSV."
            )
    try:
        with contextlib.closing(
            openpyxl.load_workbook(path, read_only=True, data_only=True)
        ) as workbook:
            sheets = {
                s.title: _read_sheet_lines(s)
                for s in workbook.worksheets
                if s.sheet_state == "visible"
            }
    except ParseError as error:
        raise OSError(error) from error
    # Sheets of notes or metadata have a small fraction of the numbers of a count table.
    sizes = {
        title: sum(len(re.findall(r'\t"?\d', line)) for line in lines)
        for title, lines in sheets.items()
    }
    titles = [title for title, size in sizes.items() if 10 * size >= max(sizes.values()) > 0]
    if len(titles) != 1:
        raise ValueError(
            f"{path} has {len(titles)} sheets with a table of numbers ({titles}); expected 1. "
            "Save the sheet of counts on its own."
        )
    if len(sheets) > 1:
        logging.getLogger("skimpute").warning(
            f"{path.name}: reading the sheet {titles[0]!r} of {list(sheets)}."
        )
    return parse_table(path, ["\n".join([*sheets[titles[0]], ""])], options)
