"""The commands and their options."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import click

import skimpute
from skimpute.cli._console import format_error, open_console
from skimpute.cli._options import (
    COMMON_OPTIONS,
    ESTIMATOR_OPTIONS,
    FILE_OPTIONS,
    FORCE_OPTION,
    INPUT_OPTIONS,
    METHOD_OPTION,
    PATH,
    PROCESSES_OPTION,
    QUIET_OPTION,
    TRACEBACK_OPTION,
    apply_options,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(
    skimpute.__version__, "--version", prog_name="skimpute", message="%(prog)s %(version)s"
)
@TRACEBACK_OPTION
def commands() -> None:
    """Impute dropouts in single-cell RNA-seq counts.

    \b
    Examples:
      skimpute demo
      skimpute compare filtered_feature_bc_matrix/ -o report.html
      skimpute impute filtered_feature_bc_matrix/ -o imputed.h5ad
    """


@commands.command()
@click.option(
    "--output",
    "-o",
    required=True,
    type=PATH,
    help=".h5ad, .zarr, .csv, .tsv, or no suffix for a 10x-style directory.",
)
@click.option("--model", type=PATH, help="Use this reference from `skimpute fit`.")
@click.option(
    "--trust", multiple=True, metavar="TYPE", help="A class of your own that --model may load."
)
@click.option(
    "--key-added", default="imputed", metavar="NAME", help="The new layer. Default: imputed."
)
@click.option(
    "--extra-layers",
    multiple=True,
    metavar="LIST",
    help="Also write these layers: log1p, and for stacking std, sample and detected. "
    "A name after ? is written only if the method has it.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster, from .zarr to .zarr.")
@apply_options(*ESTIMATOR_OPTIONS, *INPUT_OPTIONS, FORCE_OPTION, *COMMON_OPTIONS)
def impute(quiet: bool, **options: Any) -> None:
    """Impute a file of counts.

    INPUT is .h5ad, .zarr, .h5mu, .loom, .rds, Cell Ranger's .h5, an .mtx, the output directory of a
    pipeline, or a CSV, TSV or Excel table. Several inputs are joined as samples. In .h5ad and .zarr
    output the result is the layer 'imputed', and everything else is unchanged.

    \b
    Examples:
      skimpute impute sample.h5 -o out.h5ad
      skimpute impute counts.csv.gz -o out.h5ad --method tsimpute --extra-genes CD4,FOXP3
      skimpute impute atlas.h5ad -o out.h5ad --layer counts --batch-key donor --genes markers.txt
      skimpute impute control/ treated/ -o out.h5ad --method cpari --set smoother__max_epochs=50
    """
    with open_console(quiet) as log_progress:
        from skimpute.cli._impute import run_impute

        run_impute(log_progress, quiet=quiet, **options)


@commands.command()
@click.option("--output", "-o", required=True, type=PATH, help="The model file, NAME.skimpute.")
@click.option(
    "--include-training-data",
    is_flag=True,
    help="Store records of single cells and batch labels. tsimpute and cpari need this.",
)
@apply_options(*ESTIMATOR_OPTIONS, *INPUT_OPTIONS, FORCE_OPTION, *COMMON_OPTIONS)
def fit(quiet: bool, **options: Any) -> None:
    """Fit a model to a reference, and save it for `skimpute impute --model`.

    \b
    Example:
      skimpute fit atlas.h5ad -o reference.skimpute
    """
    with open_console(quiet) as log_progress:
        from skimpute.cli._fit import run_fit

        run_fit(log_progress, quiet=quiet, **options)


@commands.command()
@apply_options(METHOD_OPTION, PROCESSES_OPTION, *INPUT_OPTIONS, *COMMON_OPTIONS)
def tune(quiet: bool, **options: Any) -> None:
    """Search a method's main parameters on at most 2,000 cells, and print the best options.

    No imputation and the defaults come first, and win a tie. A setting that fails the null genes
    or the pair leak is never advised.

    \b
    Example:
      skimpute tune counts.csv --method tsimpute
    """
    with open_console(quiet) as log_progress:
        from skimpute.cli._tune import run_tune

        run_tune(log_progress, **options)


@commands.command()
@click.option("--output", "-o", type=PATH, help="Also write a self-contained .html report.")
@click.option("--labels", metavar="COLUMN", help="A column of obs with known cell types.")
@PROCESSES_OPTION
@apply_options(*INPUT_OPTIONS, FORCE_OPTION, *COMMON_OPTIONS)
def compare(quiet: bool, **options: Any) -> None:
    """Find out whether imputation helps your data, and which method to use.

    The three methods and the controls predict counts that were hidden from them, in a sample of
    at most 3,000 cells.

    \b
    Examples:
      skimpute compare filtered_feature_bc_matrix/
      skimpute compare pbmc.h5ad --labels cell_type -o report.html
    """
    with open_console(quiet) as log_progress:
        from skimpute.cli._compare import run_compare

        run_compare(log_progress, **options)


@commands.command()
@click.option("--output", "-o", required=True, type=PATH, help="The table, .csv or .tsv.")
@click.option("--column", required=True, metavar="COLUMN", help="The column of obs to compare.")
@click.option("--test", required=True, metavar="VALUE", help="The value of the tested cells.")
@click.option("--reference", required=True, metavar="VALUE", help="The value of the other cells.")
@click.option("--groupby", metavar="COLUMN", help="Test each of these groups on its own.")
@click.option(
    "--replicate", default="auto", metavar="COLUMN", help="The donors, or none. Default: auto."
)
@click.option(
    "--covariates", multiple=True, metavar="COLUMNS", help="Adjust for A,B, or none. Default: auto."
)
@click.option("--min-cells", default=10, metavar="N", help="Per sample and group. Default: 10.")
@apply_options(*FILE_OPTIONS, FORCE_OPTION, QUIET_OPTION, TRACEBACK_OPTION)
def differential(quiet: bool, **options: Any) -> None:
    """Find the genes that differ between two conditions, from the raw counts of replicates.

    \b
    Example:
      skimpute differential study.h5ad -o genes.csv --column condition --test stim --reference ctrl
    """
    with open_console(quiet) as log_progress:
        from skimpute.cli._differential import run_differential

        run_differential(log_progress, **options)


@commands.command()
@click.option(
    "--output",
    "-o",
    default="skimpute-demo.png",
    type=PATH,
    help="The figure. Default: skimpute-demo.png.",
)
@apply_options(FORCE_OPTION, *COMMON_OPTIONS)
def demo(quiet: bool, **options: Any) -> None:
    """Simulate counts, impute them, and compare with the truth. Needs no download.

    \b
    Example:
      skimpute demo -o demo.png
    """
    with open_console(quiet) as log_progress:
        from skimpute.cli._demo import run_demo

        run_demo(log_progress, **options)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. An error ends in one line on standard error and a non-zero exit."""
    try:
        commands.main(
            arguments, "skimpute", standalone_mode=False, obj={"owns_process": arguments is None}
        )
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except Exception as error:
        if "--traceback" in (sys.argv[1:] if arguments is None else arguments):
            traceback.print_exception(error)
        message, status = format_error(error)
        click.echo(f"skimpute: {message}", err=True)
        sys.exit(status)
