"""``skimpute compare``."""

import contextlib
from pathlib import Path
from typing import Any

import click

from skimpute.cli._console import ProgressCallback, to_single_line
from skimpute.cli._input import open_source, pop_input_options
from skimpute.io import check_output, write_atomically
from skimpute.report import assess, render_page


def run_compare(
    log_progress: ProgressCallback,
    output: Path | None,
    labels: str | None,
    jobs: int | None,
    seed: int,
    force: bool,
    **options: Any,
) -> None:
    """Print the table and the advice, and write the page if ``output`` is given."""
    inputs = pop_input_options(options)
    if output is not None:
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"The report is a web page: name it {output.stem}.html.")
        check_output(output, inputs.sources, force=force)
    with write_atomically(output) if output else contextlib.nullcontext() as temporary_path:
        with open_source(inputs, log_progress, hidden_column=labels) as source:
            log_progress("Running the three methods and the controls")
            assessment = assess(source, labels, seed, jobs)
        click.echo(assessment.format_table().to_string(index=False))
        for method, pairs in assessment.leaks.items():
            click.echo(to_single_line(f"Worst pairs of {method}: {pairs}"))
        click.echo(f"\n{assessment.advice.text}")
        if temporary_path is not None:
            log_progress("Drawing the figures")
            temporary_path.write_text(
                render_page(assessment, ", ".join(path.name for path in inputs.sources)),
                encoding="utf-8",
            )
    if output is not None:
        log_progress(f"Wrote {output}")
