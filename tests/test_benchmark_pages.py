"""The benchmark pages have a table for every part, and each part exists."""

import re

from tests.helpers import ROOT


def test_each_part_has_a_function_and_a_table():
    text = "".join(
        (ROOT / "docs" / name).read_text("utf-8") for name in ("benchmarks.md", "papers.md")
    )
    tables = dict(re.findall(r"<!-- table (\S+) -->(.*?)<!-- end -->", text, re.DOTALL))
    parts = {
        f"{path.stem}.{name}"
        for path in (ROOT / "benchmarks").glob("[a-z]*.py")
        if path.stem not in ("peers", "measure")
        for name in re.findall(r"^def run_(\w+)", path.read_text("utf-8"), re.MULTILINE)
    }
    assert set(tables) == parts
    assert [name for name, table in tables.items() if "|---|" not in table] == []
