"""``skimpute fit``."""

from pathlib import Path
from typing import Any

import click

from skimpute._anndata import fit_reference
from skimpute.cli._console import ProgressCallback
from skimpute.cli._input import open_source, pop_input_options
from skimpute.cli._settings import build_estimator
from skimpute.io import check_output, write_atomically, write_model


def run_fit(
    log_progress: ProgressCallback, output: Path, method: str | None, force: bool, **options: Any
) -> None:
    """Fit a model to the input, and write the model file."""
    inputs = pop_input_options(options)
    if output.resolve() == inputs.source.resolve():
        raise ValueError(f"{output} is the input. Choose another name, such as reference.skimpute.")
    check_output(output, inputs.source, force=force)
    imputer = method and build_estimator(method, **options)
    with (
        write_atomically(output) as temporary_path,
        open_source(inputs, log_progress, temporary_path.parent) as source,
    ):
        model = fit_reference(imputer or build_estimator(source.select_method(), **options), source)
        write_model(model.set_params(verbose=False, n_jobs=None), temporary_path)
    if not options["quiet"]:
        click.echo(
            f"Wrote {output}: {type(model).__name__}, fitted on {len(model.sample_indices_):,} "
            f"cells and {model.n_features_in_:,} genes."
        )
