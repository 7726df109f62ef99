"""The examples in the README and the manual, and the notebooks, all run."""

import re
import shlex

import nbformat
import pytest
from nbclient import NotebookClient

from skimpute.cli._main import commands
from tests.helpers import ROOT, get_reference_path

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if list_code_blocks(p, "python")], ids=lambda p: p.name
)
@pytest.mark.examples
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        compile("\n".join(list_code_blocks(page, "python")), page.name, "exec"),
        {"__name__": "example"},
    )


def test_command_lines_parse_and_links_resolve():
    lines = [
        line
        for page in PAGES
        for block in list_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    calls = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("skimpute ")]
    assert calls
    for name, *arguments in calls:
        commands.commands[name].make_context(name, arguments)
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
@pytest.mark.examples
def test_notebooks_run_and_draw(path, tmp_path, monkeypatch):
    if path.stem == "tutorial":
        monkeypatch.setenv("SKIMPUTE_DATA", str(get_reference_path("data").parent))
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
