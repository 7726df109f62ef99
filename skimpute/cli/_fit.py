"""``skimpute fit``."""

from pathlib import Path
from typing import Any

import click

from skimpute._anndata import fit_reference
from skimpute.cli._console import ProgressCallback
from skimpute.cli._input import open_source, pop_input_options
from skimpute.cli._settings import build_estimator
from skimpute.imputers import DONOR_RECORDS
from skimpute.io import (
    PRIVATE_MODE,
    check_output,
    reject_training_data,
    write_atomically,
    write_model,
)


def run_fit(
    log_progress: ProgressCallback,
    output: Path,
    method: str | None,
    include_training_data: bool,
    force: bool,
    **options: Any,
) -> None:
    """Fit a model to the input, and write the model file."""
    inputs = pop_input_options(options)
    if output.resolve() in map(Path.resolve, inputs.sources):
        raise ValueError(f"{output} is the input. Choose another name, such as reference.skimpute.")
    check_output(output, inputs.sources, force=force)
    imputer = method and build_estimator(method, **options)
    with (
        write_atomically(output, PRIVATE_MODE if include_training_data else None) as temporary_path,
        open_source(inputs, log_progress, temporary_path.parent) as source,
    ):
        imputer = imputer or build_estimator(source.select_method(), **options)
        if imputer.describe_outputs().preserves_observed and not include_training_data:
            reject_training_data({DONOR_RECORDS})
        model = fit_reference(imputer, source)
        write_model(
            model.set_params(verbose=False, n_jobs=None), temporary_path, include_training_data
        )
    if not options["quiet"]:
        click.echo(
            f"Wrote {output}: {type(model).__name__}, fitted on {len(model.sample_indices_):,} "
            f"cells and {model.n_features_in_:,} genes. It holds "
            + (
                "data of single cells."
                if include_training_data
                else "fitted parameters, and no counts or single cells."
            )
        )
