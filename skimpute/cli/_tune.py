"""``skimpute tune``."""

from typing import Any

import click

from skimpute.adapters import METHODS
from skimpute.cli._console import ProgressCallback
from skimpute.cli._input import open_source, pop_input_options
from skimpute.report import MAX_TUNING_CELLS, search_parameters


def run_tune(
    log_progress: ProgressCallback, method: str | None, jobs: int | None, seed: int, **options: Any
) -> None:
    """Print the table of a search, and its advice."""
    with open_source(pop_input_options(options), log_progress) as source:
        method = method or source.select_method()
        log_progress(f"Searching the settings of {method} on at most {MAX_TUNING_CELLS:,} cells")
        table, advice = search_parameters(
            source, METHODS[method](random_state=seed), method, seed, jobs
        )
    click.echo(table.to_string(index=False, float_format="{:.4g}".format))
    click.echo(f"\n{advice}")
